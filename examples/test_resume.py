"""A killed and resumed training must end with the same weights. Run: pytest examples/test_resume.py

The fault ends the first run of the test. rankrun runs it again, on new ranks with the same shared_tmp_path.
"""

import pytest

torch = pytest.importorskip("torch")

import resume  # noqa: E402

STEPS, SAVE_EVERY = 50, 10


@pytest.mark.ranks(2, inject="kill:rank=1,step=45")  # in the second epoch, and between two checkpoints
def test_a_killed_training_resumes_to_the_same_weights(shared_tmp_path):
    checkpoint = shared_tmp_path / "interrupted.pt"
    saved_step = torch.load(checkpoint)["step"] if checkpoint.exists() else 0
    resumed = resume.train(checkpoint, STEPS, SAVE_EVERY)  # the first run gets no further
    assert saved_step == 40  # to start afresh would give the same weights too

    uninterrupted = resume.train(shared_tmp_path / "uninterrupted.pt", STEPS, SAVE_EVERY)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
