"""Runs `job.py` on one or more pretended machines, with a bucket that can go away."""

import contextlib
import pathlib
import signal

from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.support.processes import Job, wait_until
from tests.support.ranks import NO_DNS, free_port, launcher_environment

SCRIPT = pathlib.Path(__file__).with_name("job.py")


class Training:
    """One attempt. Each rank has the disk of the same place in `disks`."""

    def __init__(self, site, disks, env, command):
        self._site, self.ranks, port = site, [], free_port()
        for rank, disk in enumerate(disks):
            own = {"AWS_ENDPOINT_URL": site.front.url, "DET_LITE_STAGING": site.folder / disk, **env}
            if len(disks) > 1:
                layout = launcher_environment(rank, len(disks), len(disks), port)
                own |= {**layout, **NO_DNS, "DET_LITE_JOB_SECRET": "0123456789abcdef"}
            self.ranks.append(site.stack.enter_context(Job(site.folder, *command, SCRIPT, env=own)))
        self.wait_for("resumed at")
        self.first_step = self.step = int(self.output.split("resumed at ")[1].partition(".")[0])

    @property
    def output(self):
        return self.ranks[0].output

    def wait_for(self, text):
        for rank in self.ranks:
            rank.wait_for(text)

    def tell(self, command):
        for rank in self.ranks:
            rank.process.stdin.write(f"{command}\n".encode())
            rank.process.stdin.flush()

    def save(self, times=1):
        for _ in range(times):
            self.step += 1
            self.tell("save")
            self.wait_for(f"saved {self.step}.")

    def commit(self):
        self.save()
        self.tell("wait")
        self.wait_for(f"committed {self.step}.")

    def describe(self):
        self.tell("describe")
        self.wait_for(f"described {self.step}.")

    def wait_until_on_disk(self):
        wait_until(lambda: self.step in self._site.local_steps(), describe=lambda: self.output)

    def kill(self):
        self.wait_until_on_disk()
        self.kill_at_once()

    def kill_at_once(self):
        for rank in self.ranks:
            rank.send(signal.SIGKILL)
        for rank in self.ranks:
            rank.wait()

    def end(self):
        self.tell("end")
        assert [rank.wait() for rank in self.ranks] == [0] * len(self.ranks), self.output


class Site:
    def __init__(self, folder, front, storage):
        self.folder, self.front, self.storage = folder, front, storage
        self.stack = contextlib.ExitStack()

    def start(self, disks=("disk-a",), command=(), **env):
        return Training(self, disks, {"DET_LITE_STORAGE": self.storage, **env}, command)

    def backlog(self, pattern=""):
        return sorted(self.folder.glob(f"disk-*/det-lite-backlog-*{pattern}"))

    def local_steps(self):
        steps = []
        with contextlib.suppress(FileNotFoundError):
            for path in self.backlog("/*/save.json"):
                steps.append(int(path.read_text().split('"steps_completed":')[1].partition("}")[0]))
        return sorted(steps)

    @property
    def state(self):
        return RunLog(open_store(self.storage), "job").state

    def committed_steps(self):
        return [commit.step for commit in self.state.checkpoints.values()]
