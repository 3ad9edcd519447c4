/* The sleep and wake protocol of client/lib/pool/{wake,worker,host_queue,group}.c, with a grant of 2.
 *
 * A program thread runs a loop whose two items meet, then submits two tasks and waits for them without running them.
 * The first task cannot end before the second has run. So every step needs a worker, and a lost wake-up leaves
 * a process blocked for ever, which spin reports as an invalid end state.
 *
 * Atomics are sequentially consistent, as they are in the code. Each BUG_ macro removes one precaution. */
#define WORKERS 2
#define ALLOWED(id) (id < 2 || !lead)

byte awake;       /* one bit for each worker, and their futex word */
byte sleeping;    /* the kernel's side of that futex */
byte busy_elsewhere;
bool lead, stopping;

bool loop_open;   /* it has an item for a worker */
bool met;

byte tasks, started;
bool may_have_tasks;

byte unfinished;  /* the group's word is this count and the next flag */
bool has_sleeper;
bool waiter_sleeping;

inline wake(id) {
    atomic { was_awake = (awake & id) != 0; awake = awake | id }
    if
    :: !was_awake -> sleeping = sleeping & ~id
    :: else
    fi
}

/* With ids 1 and 2, a worker's bit is its id. */
inline wake_worker_for() {
    highest = (lead -> 1 : 2);
    idle = (awake & 1) + ((awake & 2) != 0 && highest == 2);
    idle = idle - busy_elsewhere;
    if
    :: idle < 2 - busy_elsewhere ->
        do
        :: atomic { !(awake & 1) -> sleeper = 1 } wake(sleeper); if :: !was_awake -> break :: else fi
        :: atomic { (awake & 1) && !(awake & 2) && highest == 2 -> sleeper = 2 }
           wake(sleeper); if :: !was_awake -> break :: else fi
        :: (awake & 1) && ((awake & 2) || highest == 1) -> break
        od
    :: else
    fi
}

inline submit() {
    unfinished++;
    tasks++;
    may_have_tasks = true;
    wake_worker_for()
}

proctype worker(byte id) {
    byte seen, highest, sleeper, ticket;
    short idle;
    bool was_awake, must_wake;
    do
    :: stopping -> break
    :: atomic { ALLOWED(id) && loop_open -> loop_open = false } met = true
    :: may_have_tasks && (id == 1 || ALLOWED(id)) ->
        busy_elsewhere++;
        atomic {
            if
            :: tasks > 0 -> tasks--; started++; ticket = started
            :: else -> ticket = 0
            fi
        }
        if
        :: ticket ->
#ifndef BUG_NO_WAKE_ON_TAKING
            if :: may_have_tasks && tasks > 0 -> wake_worker_for() :: else fi;
#endif
            started == 2;
            atomic { unfinished--; must_wake = unfinished == 0 && has_sleeper }
            if :: must_wake -> waiter_sleeping = false :: else fi
        :: else ->
            may_have_tasks = false;
#ifndef BUG_NO_SECOND_LOOK_AT_DEQUES
            if :: tasks > 0 -> may_have_tasks = true :: else fi
#endif
        fi;
        busy_elsewhere--;
        if :: may_have_tasks && tasks > 0 -> wake_worker_for() :: else fi
    :: true -> /* The spin may run out at any moment. */
        awake = awake & ~id;
        if
#ifndef BUG_NO_LOOK_AFTER_MARKING
        :: stopping || (ALLOWED(id) && loop_open) || (may_have_tasks && (id == 1 || ALLOWED(id))) -> awake = awake | id
        :: else ->
#else
        :: true ->
#endif
            do
            :: seen = awake;
                if :: seen & id -> break :: else fi;
#ifdef BUG_FUTEX_IGNORES_WORD
                sleeping = sleeping | id;
#else
                atomic { if :: awake == seen -> sleeping = sleeping | id :: else fi }
#endif
                !(sleeping & id)
            od
        fi
    od
}

init {
    byte highest, sleeper;
    short idle;
    bool was_awake;
    atomic { awake = 3; run worker(1); run worker(2) }

    lead = true;
    loop_open = true;
    sleeper = 1;
    wake(sleeper);
    met;
    submit(); /* from inside the loop, where only worker 1 may be woken */
    if :: submit(); lead = false :: lead = false; submit() fi;
#ifndef BUG_NO_WAKE_ON_LEAVING
    if :: may_have_tasks && tasks > 0 -> wake_worker_for() :: else fi;
#endif

    do
    :: unfinished == 0 -> break
    :: else ->
#ifndef BUG_SLEEPER_NOT_ANNOUNCED
        has_sleeper = true;
#endif
        atomic { waiter_sleeping = unfinished > 0 }
        !waiter_sleeping
    od;

    stopping = true;
    for (sleeper : 1 .. WORKERS) { wake(sleeper) }
}
