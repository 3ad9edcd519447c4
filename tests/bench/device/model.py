"""The description of a job on the modelled device, which run.py sends to job.py."""

from dataclasses import dataclass

STEP_SECONDS = 0.05  # for which a step keeps the device busy


@dataclass(frozen=True)
class Work:
    script = "job.py"

    issuing: float  # the part of a step that the main thread needs to issue it
    loading: float  # the CPUs that loading needs to keep up with the device
    workers: int  # as the script sets them
    side_children: int = 0  # busy throughout, and never waited for
    awaited_children: int = 0  # started and waited for after every `awaited_every` steps
    awaited_every: int = 10
    awaited_seconds: float = 0.1  # of CPU time, for each
    awaited_later: bool = False  # they are started `awaited_every` steps before they are waited for
    strangers: int = 0  # busy processes that are not the job's, but share its scheduling group
    seconds: float = 3  # until the job ends
    timed_seconds: float = 2.4  # at its end, over which the figure is taken
