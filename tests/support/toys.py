"""A target and an in-place problem that know nothing of convolution, with a clock that solvers advance."""

import attrs
import numpy as np

import miopen_py as mi


@attrs.frozen
class Axpy(mi.Problem):
    """y += a * x, in place."""

    length: int = 16

    @property
    def key(self):
        return f"axpy-{self.length}"

    @property
    def operands(self):
        return (mi.Operand("x", (self.length,), "fp32"), mi.Operand("y", (self.length,), "fp32", "update"))

    @property
    def scalars(self):
        return {"a": 1.0}

    @property
    def flops(self):
        return 2 * self.length

    def sample(self, rng):
        x, y = rng.standard_normal((2, self.length), np.float32)
        return {"x": x, "y": y, "a": 0.5}

    def reference(self, inputs):
        return {"y": inputs["y"] + inputs["a"] * inputs["x"].astype(np.float64)}


class ToyRuntime(mi.HostRuntime):
    now_ms = 0.0

    def timer(self, call):
        def measure():
            start = self.now_ms
            call()
            return round(self.now_ms - start, 6)

        return measure


class ToyTarget(mi.Target):
    family = "toy"

    def __init__(self, model="abacus", units=4, architecture="beads", driver="1"):
        self._identity = mi.Identity(
            name=f"{model}/{units}", architecture=architecture, model=model, units=units
        )
        self._driver, self._runtime = driver, ToyRuntime()

    @property
    def identity(self):
        return self._identity

    @property
    def versions(self):
        return {"driver": self._driver}

    @property
    def runtime(self):
        return self._runtime


def solver(name, /, wti=None, ms=1.0, *, configs=None, body=None, **members):
    """A solver class for `Axpy`. A config may give its own `ms`, `workspace`, `atomic` and `accuracy`."""

    def GetSolution(self, ctx, problem, config):
        def run(x, y, out, workspace, a):
            ctx.target.runtime.now_ms += config.get("ms", ms)
            y += np.float32(a) * x
            if body is not None:
                body(x, y, workspace)

        return run

    def GetTraits(self, ctx, problem, config):
        return mi.Traits(deterministic=not config.get("atomic"), accuracy=config.get("accuracy", "strict"))

    defaults = {
        "target": "toy",
        "problem_type": Axpy,
        "IsApplicable": lambda self, ctx, problem: True,
        "GetSolution": GetSolution,
        "GetTraits": GetTraits,
        "GetWorkspaceSize": lambda self, ctx, problem, config: config.get("workspace", 0),
    }
    if wti is not None:
        defaults["GetWti"] = lambda self, ctx, problem: wti
    if configs is not None:
        defaults["GetConfigs"] = lambda self, ctx, problem: configs
    return type(name, (mi.Solver,), defaults | members)


def handle(*solvers, db=":memory:", target=None, **settings):
    return mi.Handle(target or ToyTarget(), db, registry=mi.Registry(solvers), **settings)


def record(handle, problem, *entries, **fields):
    """Publish (solver, ms[, config]) entries, as an earlier tuning run would have."""
    from finddb import Entry, Record

    listed = [Entry(name, config[0] if config else {}, ms) for name, ms, *config in entries]
    handle.engine.store.save(Record(handle.engine.store.hardware, problem.key, listed, **fields))


def run_right(solution, length=16):
    x, y = np.arange(length, dtype=np.float32), np.ones(length, np.float32)
    assert solution(x, y, a=2) is None
    np.testing.assert_array_equal(y, 1 + 2 * x)
