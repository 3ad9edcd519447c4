ALLOT(1)

# NAME

allot - share a node's CPUs among the processes that train on its accelerators

# SYNOPSIS

*allot run* [_options_] *--* _command_...++
*allot env* [_options_]++
*allot status* [*--json*] [*--user* _user_] [*--job* _job_] [*--device* _device_]++
*allot top* [*--interval* _seconds_]++
*allot explain* [*--json*] (_pid_ | _job_)++
*allot plan* [*--topology* _file_] [*--config* _file_] [*--ranks* _n_] [*--queues*] [*--json*]++
*allot watch*++
*allot set* (*--job* _job_ | *--user* _user_) (*--threads* _n_ | *--lift*)++
*allot metrics* [*--output* _file_]

# DESCRIPTION

*allotd* keeps the _ledger_, its account of the jobs on a node. Each rank of a
job, or each program that runs alone, is a _member_ of the ledger, and its
children count as part of it. A member has a guaranteed _budget_ of threads and
a _home_ of cores near its device. If it has a device to itself, its budget is
that device's _share_: processors / devices / 2. Elastic members also get _loans_
of threads on idle cores. Budget and loan together are the member's _grant_.

*allot* starts jobs, shows who has the CPUs, and sets limits. Every subcommand
takes *--help*.

# STARTING JOBS

*allot run* replaces itself with _command_. Each Python program of the job loads a
start-up hook, which asks for a budget and keeps the program's thread count in
step with it. For other programs, *allot run* exports one rank's budget as
*OMP_NUM_THREADS*. *allot env* prints the same variables as export lines for a
shell to evaluate. Both start a daemon for the user if the node has none.

*--ranks* _n_
	The number of ranks that the job starts on this node. By default it comes from the
	launcher's arguments or the rank variables.

*--threads* _n_
	Run exactly _n_ threads in each rank, whatever its budget.

*--no-bind*
	Leave CPU affinity alone, and do not hold back a rank's other children in
	favour of its own threads and its data loaders.

*--name* _name_
	The job's name.

*--elastic*
	Let Python programs borrow idle cores too.

*--tune-loaders*
	Choose each PyTorch DataLoader's number of workers while the job runs. For
	a given seed the batches do not depend on that number, but their random
	augmentations differ from stock PyTorch's. This cannot be combined with
	*--static*.

*--static*
	Load none of allot's code into the program. It keeps the exported count,
	and is bound to its home.

*--report*
	For *run*: wait as the command's parent. At its end, print each rank's CPU
	use, waiting time and loans to standard error, and whether more threads
	would have helped. Signals and the exit status are passed on.

*--pid* _pid_
	For *env*: the budget lasts as long as this process. The default is the
	caller. The devices and rank still come from the caller's variables.

# INSPECTING

*status*
	Shows devices, jobs and members. It flags members that want more than twice
	their grant (overuse), wait for CPUs that they should have (starved), keep a
	count above their budget (above_budget), run on a busy member's home
	(intruding), or whose job has lost the process that binds it (helper_gone).
	_user_ is a
	name or a uid, _job_ an id, a name or a pid, and _device_ an index or a PCI
	address.

*top*
	Shows a live map of the cores by NUMA node, and each member's recent use. A
	core shows its holder's letter, in upper case if it is on loan. The arrow
	keys scroll, and *q* quits.

*explain*
	Shows the arithmetic behind a process's budget and the source of each
	number, where its time goes, and the one change most likely to help. For a
	job, given by name or id, it shows the slowest rank. For a process outside
	allot, it shows what the process would get and what is hurting it now.

*plan*
	Shows the shares and homes of one job of _n_ ranks on this node, or
	on the node in an hwloc XML file. It needs no daemon. *--queues* adds how
	many tasks each of an interpreter's queues runs at once; see *liballot*(3).

*watch*
	Prints a line of JSON for each member, then for each join, change and leave.

*metrics*
	Prints the ledger in Prometheus's text format. *--output* replaces _file_
	atomically, for node_exporter's textfile collector.

# SETTING LIMITS

*set*
	Caps the sum of a job's or a user's threads, or lifts the cap. Only root and
	the user that the daemon runs as may do this. A member whose count cannot
	change, such as a native program, keeps the count that it has.

# ENVIRONMENT

*ALLOT_SOCKET*
	The daemon's socket. The default is _/run/allot/allot.sock_, else that of
	the user's own daemon.

*ALLOT_NUM_THREADS*
	Pins the count, as *--threads* does.

*ALLOT_DISABLE*
	If 1, *allot run* only executes the command.

*CINN_NUM_THREADS*, *OMP_NUM_THREADS*
	The first of these that the user has set is the count, if the member's home
	has that many CPUs.

*NO_COLOR*
	If not empty, turns colour off.

# EXIT STATUS

Once the command of *allot run* has started, the status is the command's own.

[[ 0
:[ Success
|  1
:  Any error not listed here
|  2
:  A wrong flag, value or subcommand, or an unusable file or socket path
|  3
:  No daemon is running, or it does not answer
|  4
:  No such process, job, user or device
|  5
:  Permission denied
|  126
:  The command cannot be executed
|  127
:  The command was not found

# EXAMPLES

Train on eight devices:

	allot run -- torchrun --nproc-per-node 8 train.py

Find out why a process is slow:

	allot explain 4121

# SEE ALSO

*allotd*(8), *lstopo*(1), *taskset*(1)
