"""JAX starts threads, so it runs in processes of its own and not in the one that forks for other tests."""

import pathlib

import pytest

from tests.support.processes import run_script

SCRIPT = pathlib.Path(__file__).with_name("jax_script.py")


@pytest.mark.slow
def test_an_optax_loop_continues_bit_for_bit_without_torch(tmp_path):
    def results(*runs):
        lines = run_script(tmp_path, SCRIPT, *runs).splitlines()
        return dict(line.split(": ", 1) for line in lines if " from step " in line.partition(": ")[0])

    first, second = results("unbroken:8", "broken:3"), results("broken:8")
    assert second["broken from step 4"] == first["unbroken from step 1"] != first["broken from step 1"]


@pytest.mark.slow
def test_jax_values_round_trip_without_torch(tmp_path):
    checks = [
        "arrays_keep_their_types",
        "arrays_go_to_the_devices_of_the_start_values",
        "start_values_are_replaced_and_not_changed",
        "optax_states_keep_their_classes",
        "an_injected_hparam_takes_its_new_value",
        "an_injected_setting_that_is_no_hparam_takes_its_new_value",
        "static_functions_come_from_the_script",
        "what_would_go_wrong_is_refused",
    ]
    assert run_script(tmp_path, SCRIPT, *checks).count("passed ") == len(checks)
