"""A wait inside a function that JAX has compiled ends as any other does."""

import signal

import jobs
import pytest

pytestmark = pytest.mark.needs("jax")
exhaustive = pytest.mark.exhaustive

# JAX runs a cheap function on the caller's thread, and another on one of its own. With a callback,
# or without asynchronous dispatch, it may do that while the caller waits where no signal reaches.
# From its third call on, a jitted function is started by JAX's C++ dispatcher.
SET_UP = """
comm = rm.world()
def compile_wait(call):
    import jax, numpy as np
    cost, start = sys.argv[1].split("-")
    jax.config.update("jax_cpu_enable_async_dispatch", cost != "synchronous")
    x = np.eye(2 if cost == "cheap" else 500, dtype="f4")
    skip = lambda y: jax.numpy.zeros_like(jax.eval_shape(call, y))
    @jax.jit
    def function(x, calls):
        y = sum(jax.numpy.tanh(x + n) @ x for n in range(12))
        return jax.lax.cond(calls, call, skip, y)
    if start == "ahead":
        function = function.lower(x, True).compile()
    for _ in range(2 * (start == "again")):
        function(x, False)
    return lambda: function(x, True)
"""
FIRST_LINE = SET_UP.count("\n") + 2  # After it, in a script.
OTHER_WAYS = "cheap-again", "synchronous-again", "costly-ahead", "cheap-ahead", "synchronous-ahead"
every_way = pytest.mark.parametrize(
    "way", ["costly-again", *(pytest.param(way, marks=exhaustive) for way in OTHER_WAYS)]
)


@every_way
def test_a_deadlock_is_reported_with_the_traced_line(tmp_path, way):
    source = f"""{SET_UP}
wait = (lambda: comm.recv(0)) if comm.rank else compile_wait(lambda x: comm.all_reduce(x))
try:
    wait()
except rm.DeadlockError as error:
    print(comm.rank, "all_reduce" in str(error), "job.py:{FIRST_LINE}" in str(error))
"""
    assert jobs.run(tmp_path, 2, source, args=[way]).lines == ["0 True True", "1 True True"]


@exhaustive
@every_way
@pytest.mark.parametrize("call", ["comm.all_reduce(x)", "endless(x)"])
def test_ctrl_c(tmp_path, way, call):
    source = f"""{SET_UP}
def endless(x):
    import jax
    own = alone
    return jax.lax.while_loop(lambda y: y == y, lambda y: own.all_reduce(y), x[0, 0])
other, alone = comm.dup(), comm.split(comm.rank)
if comm.rank == 0:
    wait = compile_wait(lambda x: {call})
    threading.Timer(1, os.kill, (os.getpid(), {signal.SIGINT.value})).start()
    try:
        wait()
    except KeyboardInterrupt:
        print("interrupted")
    open("done", "w").close()
while not os.path.exists("done"):
    time.sleep(0.05)
print(compile_wait(lambda x: other.all_gather(x[0, 0]))().shape if comm.rank == 0 else
      other.all_gather(__import__("numpy").float32(0)).shape)
"""
    assert jobs.run(tmp_path, 2, source, args=[way]).lines == ["(2,)", "(2,)", "interrupted"]


@exhaustive
@every_way
def test_a_timeout_and_a_rank_that_has_left(tmp_path, way):
    source = f"""{SET_UP}
if comm.rank == 0:
    wait = compile_wait(lambda x: comm.recv(1, out=x))
    try:
        wait()
    except rm.TimeoutError as error:
        print("late", error.ranks)
    open("done", "w").close()
    try:
        wait()
    except rm.PeerError as error:
        print("lost", error.rank)
while not os.path.exists("done"):
    time.sleep(0.05)
"""
    result = jobs.run(tmp_path, 2, source, args=[way], env={"RANKMESH_TIMEOUT": 3})
    assert result.lines == ["late (1,)", "lost 1"]
