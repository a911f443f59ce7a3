# Arguments of determined_lite.launch.slurm().
partition: null
nodes: 1
gpus: null
nproc_per_node: null
time: "1:00:00"
storage: null  # a shared folder or a bucket; null means DET_LITE_STORAGE
dry_run: false
