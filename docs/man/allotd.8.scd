allotd(8)

# NAME

allotd - share a node's CPUs among the processes that train on its accelerators

# SYNOPSIS

*allotd* [*--socket* _PATH_] [*--config* _FILE_] [*--topology* _FILE.xml_]
\[*--idle-exit* _SECONDS_] [*--check*] [*--plan* [*--ranks* _N_]]

# DESCRIPTION

*allotd* keeps the _ledger_, its account of the jobs on a node. Each rank of a job
is a _member_. The daemon gives each member a guaranteed number of threads (its
_budget_) and a _home_ of cores near its device, and lends idle cores to members
that can use them. Programs reach it through *allot*(1) and *liballot*(3), which
speak the Varlink interface _io.allot.Broker_ over a Unix socket.

It runs in the foreground, needs no privilege and opens no network port. It only
observes other processes: each client sets its own thread count and affinity. A member belongs to
the user that the kernel reports, and only that user or root can change it.

Stopping, killing or upgrading the daemon does not disturb running jobs. They
drop their loans and keep their budgets, and the next daemon on the same socket
rebuilds the ledger from the state directory.

# OPTIONS

*--socket* _PATH_
	Listen here. The default is the socket in *ALLOT_SOCKET*, which
	clients read too, else _/run/allot/allot.sock_ for root, else the user's
	own socket. A socket passed by systemd overrides all of these.

*--config* _FILE_
	Read this file in place of _/etc/allot/allot.conf_. See *allot.conf*(5).

*--topology* _FILE.xml_
	Take the node from this output of *lstopo*(1). Nothing is bound.

*--idle-exit* _SECONDS_
	Exit after this long with no member and no request.

*--check*
	Validate the configuration and exit.

*--plan* [*--ranks* _N_]
	Print, as JSON, the ledger of an empty node with one job, and exit.
	*allot plan* shows this.

# SIGNALS

*SIGHUP*
	Reload the configuration. If it is invalid, log why and keep the old
	settings.

*SIGTERM*, *SIGINT*
	Exit, leaving the state for the next daemon.

# SYSTEMD UNITS

_allotd.socket_, _allotd.service_
	The node's daemon, which runs as the user _allot_. User units of the same
	names run a daemon for one user, on a node without the system's.

_allot-metrics.timer_, _allot-metrics.service_
	Write _/run/allot-metrics/allot.prom_ every 15 seconds, for
	node_exporter's textfile collector. Off by default.

# JOURNAL FIELDS

Entries about a member carry *ALLOT_EVENT*, *ALLOT_PID*, *ALLOT_UID*,
*ALLOT_JOB* and *ALLOT_BUDGET*:

	journalctl -u allotd ALLOT_UID=1000

# FILES

_/run/allot/allot.sock_
	The system daemon's socket. Clients trust a listener that is root, their
	own user, or the owner of the socket's directory, so nobody else may be
	able to write there.

_/dev/shm/allot-UID/allot.sock_, _/run/user/UID/allot/allot.sock_
	The socket of the user's own daemon. The systemd user unit listens on the
	second, which is also used if someone else has taken the first.

_SOCKET.state/_
	The stored ledger, with the files through which each member reads its
	budget and sends reports. If it is deleted, the daemon writes
	it again, or else the jobs join the next daemon by themselves.

_/etc/allot/allot.conf_
	The configuration, which is optional.

# EXIT STATUS

0 after a signal to stop, an idle exit or a passed check. 2 for a wrong option or
configuration, or a socket that cannot be used.

# SEE ALSO

*allot*(1), *liballot*(3), *allot.conf*(5)
