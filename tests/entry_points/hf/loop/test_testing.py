from sm_launch.entry_points.hf.loop.checkpointing import TrainerCheckpoints


def test_a_stop_after_the_last_step_costs_the_test_and_not_the_model(train, materials, monkeypatch):
    monkeypatch.setattr(TrainerCheckpoints, "is_signalled", True)
    run = train({"SM_CHANNEL_TEST": materials.channels("mlm")["SM_CHANNEL_VALIDATION"]}, max_steps=1, fast_path="off")
    assert "no time was left for the test channel" in run.outputs[0]
    assert run.weights
    assert "test_loss" not in run.metrics
