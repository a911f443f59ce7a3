"""A script that trains one step for each line of its input, so that a test decides when it saves."""

import json
import math
import os
import sys

from determined_lite import core


def main():
    keep = json.loads(os.environ.get("KEEP", "null"))
    nan_from = float(os.environ.get("NAN_FROM", "inf"))
    asks_from = int(os.environ.get("ASKS_FROM", "0"))
    with core.init(run="job", keep=keep and core.Keep(**keep)) as ctx:
        state = {"steps": [], "ballast": {"text": "x" * 1000}}
        step = ctx.checkpoint.resume(state)
        assert state["steps"] == [[ctx.distributed.rank, done] for done in range(1, step + 1)]
        print(f"resumed at {step}.")
        while (command := sys.stdin.readline().strip()) != "end":
            if command == "wait":
                ctx.checkpoint.wait()
                print(f"committed {step}.")
                continue
            if command == "describe":
                ctx.train.set_metadata({"step": step})
                ctx.train.set_status("training")
                ctx.train.report_progress(0.5)
                ctx.alert("Half is done")
                ctx.distributed.allgather(None)
                print(f"described {ctx.train.get_metadata()['step']}.")
                continue
            if command == "files":
                with ctx.checkpoint.store_path() as (folder, _):
                    (folder / "weights").write_text("weeks of work")
                    print("written.")
                    sys.stdin.readline()
                continue
            step += 1
            state["steps"].append([ctx.distributed.rank, step])
            ctx.train.report_training_metrics(step, {"loss": 1 / step if step < nan_from else math.nan})
            ctx.train.report_validation_metrics(step, {"error": abs(step - 3)})
            ctx.checkpoint.save(state, step)
            print(f"saved {step}.")
            if step >= asks_from and ctx.preempt.should_preempt():
                print("stopping.")
                break


if __name__ == "__main__":
    main()
