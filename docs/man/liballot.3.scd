liballot(3)

# NAME

liballot - CPU thread budgets, and a thread pool that follows them

# SYNOPSIS

```
#include <allot.h>

cc program.c $(pkg-config --cflags --libs allot)
```

# DESCRIPTION

A process joins the node's ledger and receives a _grant_: its guaranteed budget
of threads, plus any loan of idle cores. A pool runs parallel loops and tasks on
that many threads, and follows the grant as it changes. With no daemon, the
budget is worked out locally.

Functions that can fail return 0 or a negative _errno_ value, and fill their
out-parameters only on success. The library never prints, aborts or raises a
signal. The headers in _allot/_ give each function's full contract.

## Membership

*allot_join*(_request_, _member_), *allot_leave*(_member_)
	Enter and leave the ledger. Joining blocks for at most 100 ms.

*allot_update*(_member_, _request_), *allot_is_guest*(_member_)
	State a device or a rank that the process has taken since it joined, and
	learn whether it counts as part of an ancestor and has no budget of its own.

*allot_threads*(_member_), *allot_budget*(_member_)
	The grant now, and the part of it that is guaranteed.

*allot_wait*(_member_, _seen_, _timeout_ms_)
	Block until the grant differs from _seen_.

*allot_applied*(_member_, _threads_), *allot_fix*(_member_, _threads_, _reason_)
	For a program that resizes another runtime itself. The first states how many
	threads it runs now, and the second that this number will no longer change.

*allot_loading*(_member_, _waited_seconds_, _workers_, _tuned_)
	State how long the training loop has waited for data, for *allot explain*.

## Pools

*allot_pool_new*(_member_, _pool_), *allot_pool_free*(_pool_)
	All pools of a process share one set of workers.

*allot_pool_limit*(_pool_, _threads_)
	Cap the pool's loops and queues.

*allot_pool_threads*(_pool_), *allot_pool_workers*(_pool_)
	The threads that a loop could use now, and a constant bound on worker
	indexes.

*allot_pool_activate*(_pool_), *allot_pool_deactivate*(_pool_)
	Keep the workers spinning through a burst, or park them now.

*allot_pool_affinity*(_pool_, _fn_, _arg_)
	Place the caller and each worker with a callback.

*allot_pool_profile*(_pool_, _fn_, _arg_)
	Receive the name and times of each loop and task.

## Loops

*allot_for*(_pool_, _n_, _fn_, _arg_)
	Cover _n_ items once each, by calls of _fn_(_arg_, _begin_, _end_,
	_worker_). Loops may nest, and may start from several threads at once.

*allot_for_with*(_pool_, _options_, _n_, _fn_, _arg_)
	The same with a name, a grain, a cap, or a static or dynamic split.

*allot_for_tiles*(_pool_, _options_, _rows_, _columns_, _tile_rows_, _tile_columns_, _fn_, _arg_)
	Cover a grid in tiles.

*allot_reduce*(_pool_, _options_, _n_, _fold_, _merge_, _arg_, _result_, _size_)
	A reduction whose bits do not depend on threads or timing.

*allot_for_detached*(_pool_, _group_, _options_, _n_, _fn_, _arg_)
	Start a loop on the workers alone. Wait for _group_ later.

*allot_launch*(_pool_, _name_, _tasks_, _fn_, _arg_)
	Call _fn_(_task_, _tasks_, _arg_) for each task, and return the first
	result that is not 0.

*allot_gang*(_pool_, _name_, _tasks_, _fn_, _arg_, _result_)
	The same with all tasks running at once, so they may meet at a barrier.

*allot_in_loop*(), *allot_in_task*()
	Whether the calling thread is inside a loop, or inside a task.

## Tasks

*allot_queue_new*(_pool_, _width_, _queue_), *allot_queue_free*(_queue_, _shutdown_)
	A queue that the workers serve. Freeing it drains or cancels its tasks.

*allot_queue_width*(_queue_), *allot_queue_worker*(_queue_)
	How many tasks it runs at once, and which of those the caller is.

*allot_submit*(_queue_, _group_, _name_, _fn_, _arg_)
	Have _fn_(_arg_) run later.

*allot_group_new*(_pool_, _group_), *allot_group_wait*(_group_), *allot_group_free*(_group_)
	A group counts unfinished tasks. Its waiter helps to run them.

*allot_interpreter_new*(_pool_, _place_, _ops_, _serial_, _interpreter_)
	Plan the host, device, gc and prepare queues for a program of operators.

*allot_interpreter_queue*(_interpreter_, _role_), *allot_interpreter_free*(_interpreter_, _shutdown_)
	Get one of those queues, and drain or cancel them all.

## Adapters

The C++ headers _allot/onednn.hpp_, _allot/eigen.hpp_ and
_allot/arm_compute.hpp_ run oneDNN, Eigen and Arm Compute Library on a pool.

# ERRORS

*EINVAL*
	A required pointer is NULL, or a count or size is out of range.

*ENOMEM*
	There is no memory.

*EAGAIN*
	A gang's threads cannot be created. None of its tasks has run.

*ECANCELED*
	One of the group's tasks was cancelled, or was left behind by *fork*(2).

*EOVERFLOW*
	A grid has too many tiles to count.

# ENVIRONMENT

*ALLOT_NUM_THREADS*
	Pins the thread count.

*ALLOT_SOCKET*
	The daemon's socket.

*ALLOT_DISABLE*
	If 1, the library stays off the daemon.

*ALLOT_TRACE*
	A file for a trace of each loop and task, which Perfetto opens. A dot and
	the pid are added if another process has the file. If it cannot be
	written, *allot_pool_new*() fails with the reason.

# NOTES

A forked child runs on one thread and may go on using its parent's pools.

A callback must return. It may not throw, *longjmp*(3) or end its thread.

# SEE ALSO

*allot*(1), *allotd*(8)
