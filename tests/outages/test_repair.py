"""A repair keeps the curve whole around saves that one attempt made and the next one committed."""

import json

import pytest

from determined_lite._internal.maintenance.repair import plan_run
from determined_lite._internal.storage.locate import open_store
from tests.outages.test_outages import curve, killed_in_an_outage

HOME = ".det-lite/runs/job"


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "more_steps"), [("commit", 0), ("base", 1)])
def test_an_entry_of_the_recovery_is_lost(site, lost, more_steps):
    killed_in_an_outage(site)
    training = site.start()
    training.save(more_steps)
    training.end()
    store = open_store(site.storage)
    entries = {key: json.loads(store.get(key))["body"] for key, _ in sorted(store.list(f"{HOME}/log"))}
    first = [key for key, entry in entries.items() if entry["type"] == lost][-1]
    for key in [key for key in entries if key == first or (key > first and not more_steps)]:
        store.put(key, b"")
        store.put(key.replace("/log/", "/log-copy/"), b"")
    store.put(f"{HOME}/snapshot.json", b"")

    plan_run(store, "job").carry_out()
    training = site.start()
    training.save()
    training.end()
    assert curve(site) == [*range(1, 6 + more_steps)]
