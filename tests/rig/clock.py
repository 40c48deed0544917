"""Shifts the wall clock of chosen processes, but not that of the simulated GPUs in them."""

import subprocess

from rig.cluster import Cluster

SOURCE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *time) {
    int status = syscall(SYS_clock_gettime, clock, time);
    Dl_info caller;
    if (clock != CLOCK_REALTIME) return status;
    if (dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libnvidia-ml"))
        return status;
    char link[16] = "";
    long seconds = 0;
    if (readlink(SHIFT, link, sizeof link - 1) > 0) sscanf(link, "%ld", &seconds);
    time->tv_sec += seconds;
    return status;
}
"""


class ShiftedClock:
    """A process follows it if it has `library` in `LD_PRELOAD`."""

    def __init__(self, cluster: Cluster) -> None:
        self.library = cluster.folder / "clock.so"
        self._cluster = cluster
        self._shift = cluster.folder / "shift"
        options = ["-shared", "-fPIC", f'-DSHIFT="{self._shift}"', "-xc", "-"]
        subprocess.run(["gcc", *options, "-o", self.library], input=SOURCE, text=True, check=True)

    def shift(self, seconds: int) -> None:
        """Puts the clock this far from the true time."""
        self._shift.with_suffix(".new").symlink_to(str(seconds))
        self._shift.with_suffix(".new").replace(self._shift)

    def give_to_server(self) -> None:
        """The server restarts, and follows this clock from then on."""
        self._cluster.server.stop()
        self._cluster.server = self._cluster.new_server({"LD_PRELOAD": str(self.library)})
        self._cluster.server.start()
