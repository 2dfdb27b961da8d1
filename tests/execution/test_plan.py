"""When "auto" compiles."""

from support import classes, hook, trainer

DATA = classes()


def test_auto_follows_the_length_of_the_run(builds):
    short, long = trainer(), trainer(hooks=[hook(5, on_step=lambda t, e: t.stop())])
    short.fit(DATA, epochs=3, batch_size=4)
    assert not short.plan.compiled and "18 steps" in short.plan.reason and not builds
    long.fit(DATA, epochs=10**6, batch_size=4)
    assert long.plan.compiled and len(builds) == 1
