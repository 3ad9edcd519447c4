"""Programs on liballot, with a daemon and without one."""

import errno
import os
import time

import pytest
from support import topology
from support.harness import ALLOT, BUILD, MEMBER, is_running, on_device, wait_until

starts_a_thread_after_fork = pytest.mark.skipif("tsan" in BUILD.name, reason="ThreadSanitizer forbids that")


def test_grants_change_as_members_come_and_go(node):
    first = node.library_member(on_device(0))
    assert first.ask("threads") == 6
    second, elsewhere = node.library_member(on_device(0)), node.library_member(on_device(1))
    assert (first.ask("wait", 6), second.ask("threads"), elsewhere.ask("threads")) == (3, 3, 6)
    assert node.member(elsewhere.pid)["devices"] == [topology.address(1)]
    second.ask("leave")
    assert first.ask("wait", 3) == 6
    assert {member["pid"] for member in node.members()} == {first.pid, elsewhere.pid}


def test_a_budget_ends_with_its_process_although_a_forked_child_lives(node):
    survivor, victim = node.library_member(on_device(0)), node.library_member(on_device(0))
    child = victim.ask("linger")
    survivor.wait_for(3)
    victim.process.kill()
    assert survivor.ask("wait", 3) == 6
    assert is_running(child)
    assert [member["pid"] for member in node.members()] == [survivor.pid]


def test_a_second_join_shares_the_first(node):
    member = node.library_member(on_device(0))
    assert member.ask("join", 2) == 0
    member.ask("leave")
    assert member.ask("threads") == 6
    assert len(node.members()) == 1
    member.ask("leave")
    wait_until(lambda: not node.members())


def test_joining_again_and_again_leaks_nothing(node):
    member = node.library_member(on_device(0))

    def descriptors_after(rounds):
        for _ in range(rounds):
            member.ask("leave")
            member.ask("join")
        member.wait_for(6)
        return len(os.listdir(f"/proc/{member.pid}/fd"))

    assert descriptors_after(1) == descriptors_after(100)
    assert len(node.members()) == 1
    assert len(list(node.directory.glob("*.state/*.page"))) <= 2  # one is the spare


@pytest.mark.parametrize("how", ["fork", "exec"])
def test_a_child_runs_one_thread_and_cannot_end_the_membership(node, how):
    member = node.library_member(on_device(0))
    assert member.ask(how) == 1
    assert member.ask("threads") == 6
    assert [entry["pid"] for entry in node.members()] == [member.pid]


def test_a_join_inside_a_job_is_not_counted_twice(node):
    member = node.drive(ALLOT, "run", "--name", "outer", "--", MEMBER, env=on_device(0))
    assert (member.ask("join"), member.ask("threads")) == (0, 6)
    assert [(entry["job"], entry["mode"]) for entry in node.members()] == [("outer", "elastic")]
    member.ask("leave")
    wait_until(lambda: node.member(member.pid)["mode"] == "fixed")


def test_pinned_and_fixed_counts_stay_and_lower_no_budget(node):
    pinned = node.drive(MEMBER, env=on_device(0))
    assert pinned.ask("join", 4097) == -errno.EINVAL
    assert pinned.ask("join", 20) == 0
    fixed = node.library_member(on_device(1))
    fixed.ask("fix")
    neighbours = [node.library_member(on_device(device)) for device in (0, 1)]
    assert [member.ask("threads") for member in (pinned, fixed, *neighbours)] == [20, 6, 3, 3]
    wait_until(lambda: node.member(fixed.pid).get("note") == "told to")


def test_without_a_daemon_the_users_count_stands_until_one_answers(bed):
    member = bed.library_member({"OMP_NUM_THREADS": 7, **on_device(0)}, admitted=False)
    assert member.ask("threads") == 7
    bed.start_node()
    bed.join(on_device(0))
    member.wait_for(3)


def test_a_stopped_daemon_delays_a_join_only_by_its_timeout(node):
    node.pause_daemon()
    start = time.monotonic()
    member = node.library_member({"OMP_NUM_THREADS": 13, **on_device(0)}, admitted=False)
    assert 0.1 <= time.monotonic() - start < 5
    assert member.ask("threads") == 13
    node.resume_daemon()
    member.wait_for(6)
    assert len(node.members()) == 1


def test_a_member_that_gave_up_waiting_leaves_nothing_behind(node):
    node.pause_daemon()
    node.library_member(admitted=False).ask("leave")
    node.resume_daemon()
    assert not node.members()


def test_a_leave_gets_through_a_full_report_channel(node):
    member = node.library_member()
    node.pause_daemon()
    for _ in range(1100):  # a FIFO holds 1,024 reports
        member.ask("applied", 1)
    member.ask("leave")
    node.resume_daemon()
    wait_until(lambda: not node.members(), timeout=5)


def test_allot_disable_keeps_the_library_off_the_daemon(node):
    member = node.library_member({"ALLOT_DISABLE": 1, "OMP_NUM_THREADS": 40}, admitted=False)
    assert member.ask("threads") == 40
    assert not node.members()


@pytest.mark.parametrize("daemon", [True, False])
def test_a_join_fits_a_stack_of_32_kib(bed, daemon):
    member = (bed.start_node() if daemon else bed).drive(MEMBER, env={"LOCAL_RANK": 1})
    assert member.ask("small") == 0
    assert member.ask("threads") >= 1


def test_the_library_takes_no_standard_descriptor_that_the_program_has_closed(node):
    member = node.drive(MEMBER)
    assert member.ask("closed") == 0
    assert node.member(member.pid)


def test_reports_never_go_into_a_file_that_has_taken_the_fifos_number(node):
    member = node.drive(MEMBER, cwd=node.directory)
    member.ask("join")
    assert member.ask("daemonise") == 63
    member.ask("fix", 5)
    wait_until(lambda: node.member(member.pid)["threads"] == 5)
    member.ask("leave")
    wait_until(lambda: not node.members())
    assert (node.directory / "log").read_bytes() == b""


def test_a_provisional_member_has_no_device_until_it_picks_one(node):
    member = node.drive(MEMBER, env=on_device("4,5,6"))
    member.ask("load")
    assert (node.member(member.pid)["devices"], node.member(member.pid)["mode"]) == ([], "following")
    assert member.ask("threads") == 48
    member.ask("pick", 1)
    assert (node.member(member.pid)["devices"], member.ask("threads")) == ([topology.address(5)], 6)


@starts_a_thread_after_fork
def test_a_forked_child_is_a_guest_until_it_is_a_rank_and_then_takes_a_provisional_parents_place(node):
    member = node.drive(ALLOT, "run", "--", MEMBER)
    member.ask("load")
    child = member.ask("child")
    assert (member.ask("guest"), member.ask("threads")) == (1, 1)
    member.ask("load")
    assert (member.ask("guest"), member.ask("threads")) == (1, 48)
    assert [entry["pid"] for entry in node.members()] == [member.pid]
    member.ask("rank", 3)
    assert (member.ask("guest"), member.ask("threads")) == (0, 6)
    assert [(entry["pid"], entry["devices"]) for entry in node.members()] == [(child, [topology.address(3)])]
    member.ask("end")
    wait_until(lambda: [entry["pid"] for entry in node.members()] == [member.pid])


@starts_a_thread_after_fork
def test_a_rank_stays_a_member_beside_the_ranks_that_it_starts(node):
    member = node.drive(ALLOT, "run", "--", MEMBER)
    member.ask("rank", 0)
    child = member.ask("child")
    member.ask("rank", 1)
    assert [(entry["pid"], entry["rank"]) for entry in node.members()] == [(member.pid, 0), (child, 1)]
    assert len(node.call("Status")["jobs"]) == 1


def test_an_update_ends_a_fixed_count(node):
    member = node.library_member(on_device(0))
    member.ask("fix", 5)
    wait_until(lambda: node.member(member.pid)["mode"] == "fixed")
    member.ask("pick", 0)
    assert (member.ask("threads"), node.member(member.pid)["mode"]) == (6, "following")


def test_a_leave_gets_through_after_the_program_has_closed_the_fifo(node):
    member = node.drive(MEMBER, cwd=node.directory)
    for command in ("join", "daemonise", "leave"):
        member.ask(command)
    wait_until(lambda: not node.members())


@pytest.mark.skipif("tsan" in BUILD.name, reason="the sanitizer keeps a thread of its own")
def test_a_process_ends_with_its_own_last_thread(node):
    member = node.library_member()
    print("exit", file=member.process.stdin, flush=True)
    assert member.process.wait(20) == 0


def test_a_child_that_reaches_the_daemon_before_its_parent_ends_up_as_its_guest(node):
    member = node.drive("sh", "-c", f'"{MEMBER}"; :', env=on_device(0))
    member.ask("join")
    node.call("Join", pid=member.pid, request={"running": 6, "environment": {"CUDA_VISIBLE_DEVICES": "0"}})
    member.wait_for(1)
    assert [(entry["pid"], entry["budget"]) for entry in node.members()] == [(member.pid, 6)]


def test_a_child_that_joined_before_its_parent_ever_asked_stays_a_member(node):
    member = node.drive("sh", "-c", f'"{MEMBER}"; :', env=on_device(0))
    member.ask("join")
    node.call("Join", pid=member.pid, request={"environment": {"CUDA_VISIBLE_DEVICES": "0"}})
    assert [entry["budget"] for entry in node.members()] == [3, 3]
