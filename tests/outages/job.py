"""A script that trains one step for each line of its input, so that a test decides when it saves."""

import json
import os
import sys

from determined_lite import core


def main():
    keep = json.loads(os.environ.get("KEEP", "null"))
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
            step += 1
            state["steps"].append([ctx.distributed.rank, step])
            ctx.train.report_training_metrics(step, {"loss": 1 / step})
            ctx.train.report_validation_metrics(step, {"error": abs(step - 3)})
            ctx.checkpoint.save(state, step)
            print(f"saved {step}.")
            if ctx.preempt.should_preempt():
                print("stopping.")
                break


if __name__ == "__main__":
    main()
