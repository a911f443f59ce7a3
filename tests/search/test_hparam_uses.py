"""Which hparams a script's source reads. In doubt it reads them all."""

import runpy
import sys

import pytest

from determined_lite._internal.search import hparam_uses


class Anything(dict):
    def __missing__(self, key):
        return Anything()


class Context:
    def __init__(self):
        self.reads = set()

    @property
    def hparams(self):
        self.reads |= hparam_uses.read_by(sys._getframe(1))
        return Anything()


def reads_of(folder, source, name="__main__"):
    (folder / "train.py").write_text(source)
    ctx = Context()
    runpy.run_path(str(folder / "train.py"), {"ctx": ctx}, name)
    return {".".join(path) for path in ctx.reads}


@pytest.mark.parametrize(
    ("source", "reads"),
    [
        ("ctx.hparams['lr'], ctx.hparams.get('wd', 0)", {"lr", "wd"}),
        ("hp = ctx.hparams; print(hp); lr = hp['lr']", {"lr"}),
        ("hp, n = ctx.hparams, 1; model = hp['model']; n and 0 or model['width']", {"model.width"}),
        ("def train(n, config): config['lr']\ntrain(1, ctx.hparams)", {"lr"}),
        ("hp = ctx.hparams\nif 0: hp['momentum']", {"momentum"}),
        ("dict(**ctx.hparams['model'])", {"model"}),
        ("def walk(node): return node and walk(node['next'])\nwalk(ctx.hparams)", None),
        ("dict(**ctx.hparams)", None),
        ("hp = ctx.hparams; key = 'lr'; hp[key]", None),
        ("hp = ctx.hparams; list(hp.items())", None),
        ("hp = ctx.hparams; hp['lr']; str(locals())", None),
        ("ctx.hparams.get('lr'); getattr(ctx, 'hparams')\ngetattr(ctx, 'hparams')", None),
        ("def train(*parts): pass\ntrain(ctx.hparams)", None),
        ("def train(a, b): b['lr']\ntrain(*[1], ctx.hparams)", None),
        ("ctx.config = ctx.hparams", None),
    ],
)
def test_reads(tmp_path, source, reads):
    found = reads_of(tmp_path, source)
    assert found == reads if reads else "" in found


def test_a_modules_variable_may_be_read_anywhere(tmp_path):
    assert reads_of(tmp_path, "hp = ctx.hparams; hp['lr']", name="settings") == {""}


def test_a_script_that_runs_later_may_read_a_name(tmp_path):
    (tmp_path / "evaluate.py").write_text("threshold = info.trial.hparams['threshold']")
    named = [hparam_uses.is_named_beside(str(tmp_path / "train.py"), name) for name in ("threshold", "lr")]
    assert named == [True, False]
