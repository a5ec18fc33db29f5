"""A communicator's calls for the front ends, which word errors in their own library's way.

Each takes the communicator first, and runs the same plan as its method. If the arguments are not
acceptable it gives NotImplemented, with nothing started, and the front end parses them itself.
"""

from rankmesh.comm.collectives import Collectives
from rankmesh.core.methods import attempt

all_gather = attempt(Collectives.all_gather)
all_reduce = attempt(Collectives.all_reduce)
all_to_all = attempt(Collectives.all_to_all)
broadcast = attempt(Collectives.broadcast)
reduce_scatter = attempt(Collectives.reduce_scatter)
