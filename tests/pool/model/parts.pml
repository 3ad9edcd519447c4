/* The parts of client/lib/pool/loop.c: a caller runs two loops through one slot, with two workers that may
 * come at any time, stall across loops, steal, and shed their loan in mid-loop.
 *
 * Every unit must run exactly once and before the caller returns, and the caller must never sleep through the
 * end. Each BUG_ macro resteals one precaution. */
#define PARTS 3
#define UNITS 3

/* A part's word. */
#define WORD(tag, owned, begin, end) ((tag) << 5 | (owned) << 4 | (begin) << 2 | (end))
#define TAG(word) ((word) >> 5)
#define OWNED(word) ((word) >> 4 & 1)
#define BEGIN(word) ((word) >> 2 & 3)
#define END(word) ((word) & 3)
#define HAS_UNITS(word) (BEGIN(word) < END(word))
#define FIRST(part) ((part) == 0 -> 0 : ((part) == 1 -> 1 : UNITS))
#define INITIAL(tag, part) WORD(tag, (part) == 0, FIRST(part), FIRST(part + 1))

byte parts[PARTS];
byte slot_tag, steals, done;
bool caller_asleep, caller_sleeping;

inline read_part(part) {
    atomic { word = parts[part]; state = word }
    if
    :: TAG(word) == tag
    :: else ->
#ifdef BUG_NO_TAG_CHECK
        state = INITIAL(tag, part)
#else
        state = (slot_tag == tag -> INITIAL(tag, part) : WORD(0, 1, 0, 0))
#endif
    fi
}

#define exchange(part, wanted) \
    d_step { ok = parts[part] == word; if :: ok -> parts[part] = wanted :: else fi; word = 0 }

inline run_own_part() {
    do
    :: read_part(own);
        if :: !HAS_UNITS(state) -> break :: else fi;
        exchange(own, state + 4);
        if
        :: ok -> d_step { assert(slot_tag == tag && !(done >> BEGIN(state) & 1)); done = done | 1 << BEGIN(state); state = 0 }
            if :: own != 0 -> break :: true fi
        :: else
        fi
    od;
    state = 0
}

#define CUT (OWNED(state) -> (BEGIN(state) + END(state)) / 2 : BEGIN(state))

inline steal() {
    read_part(victim);
    if
    :: HAS_UNITS(state) ->
#ifndef BUG_NO_STEAL_COUNT
        if :: own != 0 -> steals++ :: else fi;
#endif
        exchange(victim, (state & ~3) | CUT);
        if :: ok -> parts[own] = WORD(tag, 1, CUT, END(state)); run_own_part() :: else fi
    :: else
    fi;
    state = 0
}

/* Each takes part once, to keep the search small. */
proctype worker(byte own) {
    byte tag, word, state, victim;
    bool ok;
    atomic { slot_tag != 0 -> tag = slot_tag }
    read_part(own);
    if :: OWNED(state) -> goto gone :: else fi;
    exchange(own, state | 16);
    if :: !ok -> goto gone :: else fi;
    if
    :: run_own_part()
    :: read_part(own);
        if
        :: !HAS_UNITS(state) -> if :: victim = 0 :: victim = 3 - own fi; steal()
        :: else
        fi
    fi;
    atomic { if :: TAG(parts[own]) == tag -> parts[own] = parts[own] & ~16 :: else fi }
#ifndef BUG_CALLER_NOT_WOKEN
    atomic { ok = caller_asleep; caller_asleep = false }
    if :: ok -> caller_sleeping = false :: else fi;
#endif
gone:
    skip
}

init {
    byte tag, word, state, step, victim, steals_before;
    byte own = 0;
    bool ok, others, worked, marked_asleep;
    atomic { run worker(1); run worker(2) }
    for (tag : 1 .. 2) {
        atomic { done = 0; slot_tag = tag }
        run_own_part();
        do
        :: atomic { steals_before = steals; others = false; worked = false }
            /* From the last part down, so that a thief can be behind the scan with only three parts. */
            for (step : 1 .. PARTS - 1) {
                victim = PARTS - step;
                read_part(victim);
                if
                :: HAS_UNITS(state) -> worked = true; steal()
                :: OWNED(state) && !HAS_UNITS(state) -> others = true
                :: else
                fi
            }
            if
            :: !worked && !others && steals == steals_before -> break
            :: !worked && others && !marked_asleep -> caller_asleep = true; marked_asleep = true
            :: !worked && others && marked_asleep ->
                atomic { caller_sleeping = caller_asleep; marked_asleep = false }
                !caller_sleeping
            :: else
            fi
        od;
        assert(done == (1 << UNITS) - 1)
    }
}
