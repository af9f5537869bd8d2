from tests.support.public_names import TRAINERS, check, trainers


def test_the_trainers_public_surface_is_the_pinned_one():
    check(TRAINERS, trainers())
