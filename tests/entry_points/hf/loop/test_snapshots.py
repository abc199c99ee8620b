import torch
from safetensors.torch import load_file

from sm_launch.entry_points.hf.loop import snapshots
from tests.support import write


def test_what_is_written_later_is_the_state_as_it_was_and_only_what_fits_waits(tmp_path):
    def make():
        weights = {str(kind): torch.arange(3).to(kind) for kind in (torch.bool, torch.bfloat16, torch.int64)}
        return {**weights, "number": torch.tensor(2.0), "empty": torch.ones(0, 2), "table": torch.ones(3, 5)}

    weights, steps, later, save = make(), [1], {}, torch.save
    with snapshots.instead_of_writing(tmp_path, 300, later.__setitem__):
        snapshots.save_weights(weights, tmp_path / "weights")
        torch.save({"weights": weights, "tied": weights["table"].detach(), "steps": steps}, tmp_path / "state")
        torch.save(torch.ones(50), tmp_path / "too large")
    assert torch.save is save
    assert [path.name for path in tmp_path.iterdir()] == ["too large"]
    steps.append(2)
    for weight in weights.values():
        weight.zero_()
    for write_file in later.values():
        write_file()
    torch.testing.assert_close(load_file(tmp_path / "weights"), make())
    state = torch.load(tmp_path / "state")
    torch.testing.assert_close(state["weights"], make())
    assert state["steps"] == [1] and state["tied"].data_ptr() == state["weights"]["table"].data_ptr()


def test_the_limits_of_enclosing_cgroups_count_and_their_file_cache_does_not(tmp_path):
    files = {
        "job/step": {"memory.max": "max", "memory.current": 5, "memory.stat": "active_file 1"},
        "job": {"memory.max": 100, "memory.current": 90, "memory.stat": "active_file 10\ninactive_file 20"},
        "memory": {"memory.limit_in_bytes": 50, "memory.usage_in_bytes": 45, "memory.stat": "total_active_file 2"},
    }
    for folder, contents in files.items():
        for name, content in contents.items():
            write(tmp_path / folder / name, f"{content}\n")
    own = write(tmp_path / "own", "4:memory:/docker/outside\n0::/job/step\n")
    assert list(snapshots._free_in_cgroups(own, tmp_path)) == [40, 7]


def test_a_save_fills_the_buffers_of_the_one_before_with_its_own_values():
    first, weights = snapshots.Buffers(), [torch.zeros(4), torch.ones(4)]
    places = {first.copy(weight).data_ptr() for weight in weights}
    second = snapshots.Buffers(first)
    copies = [second.copy(weight + 2) for weight in [*weights, torch.full((4,), 2.0)]]
    assert [each.tolist() for each in copies] == [[2.0] * 4, [3.0] * 4, [4.0] * 4]
    assert {each.data_ptr() for each in copies[:2]} == places
