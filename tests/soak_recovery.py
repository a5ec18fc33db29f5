"""Kills ranks at random moments, in jobs that replace them or go on, with a launcher or none.

    python tests/soak_recovery.py KILLS [SEED]

Kills come singly and in bursts, and so also hit recovery and replacements that are starting. Ranks
are suspended too. No job may hang, disagree on its members or flags, compute a wrong result, drop a
living rank or leave a process, and a long job's memory must stay flat.
"""

import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import jobs

RANK = Path(__file__).with_name("recovery_rank.py")
# Bytes for each kill. A lost process's slot and the record of its end stay, by design.
MOST_SHARED_GROWTH, MOST_PRIVATE_GROWTH = 1024, 2048


class Log:
    """What the ranks print, checked as it comes."""

    def __init__(self, processes):
        self.files = {process._files[0].fileno(): 0 for process in processes}
        self.processes = processes
        self.ready, self.finished, self.outcomes, self.working = {}, set(), {}, 0
        self.shared_bytes = 0  # Right after the latest recovery.

    def read(self):
        for fd, position in self.files.items():
            data, _, _ = os.pread(fd, 2**26, position).rpartition(b"\n")
            self.files[fd] += len(data) + bool(data)
            for line in data.decode().splitlines():
                self._note(*line.split(" ", 2))

    def _note(self, word, first="", rest=""):
        assert word != "wrong", f"a wrong result of {first} {rest}"
        if word == "working":
            self.working += 1
        elif word == "holding" and first:
            self.shared_bytes = int(first)
        elif word == "ready" and rest:
            self.ready[int(rest)] = int(first)
        elif word == "finished" and first:
            self.finished.add(int(first))
        elif word == "regrouped" and rest.endswith(")"):  # A kill may cut a line short.
            assert self.outcomes.setdefault(first, rest) == rest, "the members differ"
        elif word == "agreed" and rest.endswith("e"):
            step, flag = rest.split()
            assert self.outcomes.setdefault((first, step), flag) == flag, "the flags differ"

    def wait_for(self, condition, what):
        def holds():
            self.read()
            return condition()

        try:
            jobs.wait_until(holds, what)
        except AssertionError as error:
            error.add_note("\n".join(each.so_far().err[-3000:] for each in self.processes))
            raise

    def wait_for_work(self):
        self.read()
        enough = self.working + 2  # One may have been on its way.
        self.wait_for(lambda: self.working >= enough, "the ranks to work again")


def children_of(pid):
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def private_bytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


def disturb(rng, candidates, most):
    """Kills up to `most` of `candidates()`, maybe while another is suspended. Returns those."""
    killed = []
    time.sleep(rng.random() * 0.02)
    suspended = rng.choice(candidates()) if rng.random() < 0.15 else None
    if suspended:
        os.kill(suspended, signal.SIGSTOP)
    for _ in range(min(most, rng.choice([1, 1, 2, 2, 3, 4]))):
        if living := [pid for pid in candidates() if pid not in killed]:
            killed.append(max(living) if rng.random() < 0.3 else rng.choice(living))
            os.kill(killed[-1], signal.SIGKILL)
            time.sleep(rng.choice([0, 0.002, 0.01, 0.05, 0.2]) * rng.random())
    if suspended and suspended not in killed:
        time.sleep(rng.random() * 0.2)
        os.kill(suspended, signal.SIGCONT)
    return killed


def start(directory, size, how, seed, *flags):
    command = [*jobs.RANKMESH, "run", "-n", size, *flags, RANK, how, seed]
    # So that malloc gives large arrays back, and a rank's size shows what it holds.
    return jobs.Started(command, directory, env={"MALLOC_MMAP_THRESHOLD_": 2**17})


def soak_replacing(directory, rng, size, kills):
    """Returns what the shared, a spared rank's and the launcher's memory gain for each kill."""
    flags = "--on-failure", "replace", "--max-restarts", 2 * kills
    with start(directory, size, "repair", rng.random(), *flags) as job:
        log, killed, samples = Log([job]), [], []
        log.wait_for(lambda: len(log.ready) == size, "the ranks to start")
        spared = rng.choice(list(log.ready)) if kills >= 200 else None
        # There all others are killed, since the pools and channels of living ranks vary by MBs.
        checkpoints, shared = [kills // 3, kills - size + 1] if spared else [], []

        def candidates():
            living = children_of(job.pid)
            return [pid for pid in living if pid != spared and pid not in killed]

        while len(killed) < kills:
            if is_checkpoint := len(killed) in checkpoints:
                for pid in candidates():
                    os.kill(pid, signal.SIGKILL)
                    killed.append(pid)
            else:
                until = min(each for each in [*checkpoints, kills] if each > len(killed))
                killed.extend(disturb(rng, candidates, until - len(killed)))
            log.wait_for(lambda: not set(killed) & set(children_of(job.pid)), "the dead to go")
            log.wait_for(lambda: len(set(children_of(job.pid)) & log.ready.keys()) == size, "joins")
            log.wait_for_work()
            samples.append((len(killed), private_bytes(spared or job.pid), private_bytes(job.pid)))
            shared += [log.shared_bytes] * is_checkpoint
        (directory / "stop").touch()
        result = job.finish()
        log.read()
    assert result.code == 0, result.err
    lines = result.err.splitlines()
    assert len(lines) == kills and all("by SIGKILL; replacing it" in each for each in lines), lines
    assert log.finished == set(range(size))
    jobs.assert_gone([*log.ready, *killed])
    if not spared:
        return None
    # Its use comes and goes, so the minima show what a process keeps for good.
    quarter = len(samples) // 4
    early, late = (
        [min(column) for column in zip(*rows, strict=True)]
        for rows in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    private = [(b - a) / (late[0] - early[0]) for a, b in zip(early[1:], late[1:], strict=True)]
    return [(shared[1] - shared[0]) / (checkpoints[1] - checkpoints[0]), *private]


def soak_shrinking(directory, rng, size, kills, has_launcher):
    with contextlib.ExitStack() as stack:
        seed = rng.random()
        if has_launcher:
            started = [start(directory, size, "shrink", seed, "--on-failure", "continue")]
        else:
            commands = [[sys.executable, RANK, "shrink", seed, rank, size] for rank in range(size)]
            started = [jobs.Started(command, directory) for command in commands]
        processes = [stack.enter_context(each) for each in started]
        log, killed = Log(processes), []
        log.wait_for(lambda: len(log.ready) == size, "the ranks to start")
        while len(killed) < kills:
            living = [pid for pid in log.ready if pid not in killed]
            killed += disturb(rng, lambda living=living: living, kills - len(killed))
            jobs.assert_gone(killed)
            log.wait_for_work()
        (directory / "stop").touch()
        results = [each.finish() for each in processes if each.pid not in killed]
        log.read()
    assert all(result.code == 0 for result in results), [result.err for result in results]
    assert sum(len(result.err.splitlines()) for result in results) == kills * has_launcher
    assert log.finished == {rank for pid, rank in log.ready.items() if pid not in killed}
    jobs.assert_gone(log.ready)


def soak(kills, seed):
    rng, left = random.Random(seed), kills
    for turn in range(kills):
        if left <= 0:
            break
        size = 3 + turn // 9 % 6
        with tempfile.TemporaryDirectory() as name:
            if turn % 9:
                count = min(left, rng.randint(size - 2, size - 1))
                soak_shrinking(Path(name), rng, size, count, has_launcher=turn % 3 > 0)
            elif growth := soak_replacing(Path(name), rng, size, count := min(left, 300)):
                shared, private, launcher = growth
                print(
                    f"{size} ranks, {count} kills; bytes gained for each: {shared:.0f} shared, "
                    f"{private:.0f} in a rank, {launcher:.0f} in the launcher",
                    flush=True,
                )
                assert shared < MOST_SHARED_GROWTH and max(private, launcher) < MOST_PRIVATE_GROWTH
        left -= count
    print(f"{kills} kills")


if __name__ == "__main__":
    soak(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
