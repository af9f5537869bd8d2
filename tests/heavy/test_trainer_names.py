from tests.support.public_names import of_modules, pinned


def test_the_trainers_public_surface_is_the_pinned_one():
    modules = (f"rollout.trainers.{name}" for name in ("trl", "gym", "sb3"))
    assert list(of_modules(*modules)) == pinned("heavy/trainer_names.txt")
