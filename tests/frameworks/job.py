"""Runs one of the programs, and talks to the probes in its processes."""

import contextlib
import json
import os
import re
import select
import signal
import socket
import sys
from pathlib import Path

from support.harness import wait_until

START_SECONDS = 180


class Probe:
    """One process of a job, as programs/probe.py describes it."""

    def __init__(self, connection):
        connection.settimeout(START_SECONDS)
        self.channel = connection.makefile("rw")
        connection.close()
        vars(self).update(json.loads(self.channel.readline()))

    def counts_now(self):
        """Only a process that holds answers this."""
        print(file=self.channel, flush=True)
        return json.loads(self.channel.readline())["counts"]


class Job(contextlib.AbstractContextManager):
    """A case, started behind `launcher`. Entering waits until every process has reported."""

    def __init__(self, bed, case, launcher=()):
        self.bed, self.case, self.launcher = bed, case, launcher
        self.output = bed.directory / "output.log"
        self.listener = socket.create_server(str(bed.directory / "probe"), family=socket.AF_UNIX)
        self.probes, self.started = {}, []

    def __enter__(self):
        try:
            if self.case.detached:
                assert self.start(*self.launcher, *self.case.detached).wait(START_SECONDS) == 0
                self.process = self.start(*self.case.command)
            else:
                self.process = self.start(*self.launcher, *self.case.command)
            wait_until(self.all_have_reported, START_SECONDS)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.release()
        self.listener.close()
        # What a command has detached stays in its process group.
        for process in self.started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        print(self.output.read_text())

    def start(self, *command):
        directory = self.bed.directory
        env = {
            "PROBE_SOCKET": self.listener.getsockname(),
            "PATH": f"{Path(sys.executable).parent}:{self.bed.environment['PATH']}",
            "HOME": directory,
            "TMPDIR": directory,
            **self.case.env,
        }
        with self.output.open("a") as log:
            process = self.bed.start(*command, env=env, cwd=directory, stdout=log, stderr=log)
        self.started.append(process)
        return process

    def all_have_reported(self):
        assert self.process.poll() is None, "the job ended early"
        if select.select([self.listener], [], [], 0.2)[0]:
            probe = Probe(self.listener.accept()[0])
            self.probes.setdefault(probe.name, probe)
        return self.probes.keys() == {*self.case.members, *self.case.workers}

    def release(self):
        for probe in self.probes.values():
            probe.channel.close()

    def finish(self):
        self.release()
        assert self.process.wait(START_SECONDS) == 0

    def complaints(self):
        """The warnings and errors that it has printed, less what differs from run to run."""
        lines = self.output.read_text().replace(str(self.bed.directory), "").splitlines()
        return {re.sub(r"\d+", "", line) for line in lines if re.search(r"(?i)warn|error|^allot", line)}
