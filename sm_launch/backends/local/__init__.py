"""The rehearsal: the real bundle and the real launchers on this machine, with no Docker, no root and no AWS."""

from sm_launch.backends.local.sizing import place as place
from sm_launch.traits import Traits

TRAITS = Traits("this machine", is_rehearsal=True)
