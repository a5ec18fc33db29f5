"""Objects that users keep in pickles. Run under a release, it writes them to the file named."""

import pickle
import sys

import numpy as np

import rankmesh as rm
from rankmesh import MPI, gradients


def gradient_state(comm):
    sync = gradients.GradientSync(comm, compression=gradients.TopK(0.5))
    sync.reduce({"w": np.arange(4, dtype="f4")})
    return sync.state_dict()


def filled_status():
    status = MPI.Status()
    status.source, status.tag = 1, 2
    status.Set_elements(MPI.INT, 3)
    return status


def objects(comm):
    return [
        rm.ANY,
        rm.Relation.SIMILAR,
        rm.Group([3, 1]),
        rm.Layout(dp=2, tp=3),
        rm.Placement(16, 4),
        rm.Status(1, 2, (3,), np.dtype("f4")),
        rm.Error("text"),
        rm.MismatchError("text"),
        rm.DeadlockError("text"),
        rm.UnsupportedError("text"),
        rm.PeerError("text", 2, "raised"),
        rm.TimeoutError("text", (1, 2)),
        gradients.TopK(0.25),
        gradients.RandomK(0.25),
        gradient_state(comm),
        MPI.COMM_WORLD,
        MPI.DOUBLE,
        MPI.DOUBLE.Create_vector(2, 1, 3),
        MPI.SUM,
        MPI.IN_PLACE,
        MPI.Exception(MPI.ERR_RANK),
        MPI.Info.Create({"key": "value"}),
        filled_status(),
    ]


if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:
        pickle.dump(objects(rm.world()), file)
