"""resume() refuses at the first start what a later save or resume could not handle."""

import dataclasses

import accelerate
import pytest
import torch

from determined_lite import data
from tests.state.support import resume, saved_steps, start


@dataclasses.dataclass
class Settings:
    activation: object


class Abstract:
    def state_dict(self):
        raise NotImplementedError

    load_state_dict = state_dict


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"b": [0, object()]}, r"state\['a'\]\['b'\]\[1\]: it is an object of type builtins.object"),
        (Settings(torch.relu), r"state\['a'\]\['activation'\]"),
        (Settings(torch.nn.ReLU()), "a name of its own"),
        (torch.nn.Linear(1, 1, device="meta"), r"state\['a'\]\['weight'\]: it is a meta tensor"),
        (Abstract(), r"state\['a'\].*NotImplementedError"),
    ],
)
def test_what_cannot_be_saved_is_refused(tmp_path, value, message):
    with pytest.raises(TypeError, match=message):
        resume(tmp_path, {"a": value})


def test_a_state_dict_in_place_of_its_object_is_refused_by_resume_and_not_by_save(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    objects = {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer),
        "GradScaler": torch.amp.GradScaler("cpu"),
        "loader": data.ResumableLoader(range(4), batch_size=2),
        "stream": data.ResumableStream([4], read=range, batch_size=2),
    }
    dicts = {name: value.state_dict() for name, value in objects.items()}
    with start(tmp_path) as ctx:
        for name, value in dicts.items():
            with pytest.raises(TypeError, match=rf"state\['a'\] is the result.*Put the {name} itself"):
                ctx.checkpoint.resume({"a": value})
        ctx.checkpoint.resume({"model": model.state_dict(), "loaded by the script": dicts})
        ctx.checkpoint.save(dicts, 1)
    assert saved_steps(tmp_path) == [1]


def test_a_loader_of_accelerate_is_refused_unless_it_is_stateful(tmp_path):
    def prepared(**options):
        return accelerate.data_loader.DataLoaderShard(range(4), batch_size=2, **options)

    with pytest.raises(TypeError, match=r"state\['batches'\] is a DataLoader.*ResumableLoader"):
        resume(tmp_path, {"batches": prepared()})
    assert resume(tmp_path, {"batches": prepared(use_stateful_dataloader=True)}) == 0


def test_objects_that_have_no_state_until_they_are_used_are_accepted(tmp_path):
    class Late:
        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    assert resume(tmp_path, {"late": Late(), "lazy": torch.nn.LazyLinear(2)}) == 0
