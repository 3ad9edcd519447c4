"""Several users on one daemon, and the limits that keep one from exhausting it."""

import contextlib
import json
import os
import select
import shutil
import socket
import struct
import time
from pathlib import Path

import pytest
from support.harness import ALLOT, ALLOTD, BUILD, VarlinkError, on_device, wait_until

ALICE, BOB = 60001, 60002
STATUS = b'{"method": "io.allot.Broker.Status", "parameters": {"cores": true}}\0'

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def connect_as(bed, uid):
    """The kernel records the effective user at connect()."""
    os.seteuid(uid)
    try:
        return bed.connect()
    finally:
        os.seteuid(0)


def call_as(bed, user, method, **parameters):
    with connect_as(bed, user) as connection:
        return connection.call(method, **parameters)


def process_of(bed, uid):
    return bed.start("sleep", "infinity", user=uid).pid


def assert_bob_is_served(bed):
    assert call_as(bed, BOB, "Join", pid=process_of(bed, BOB))["threads"] >= 1


def read_until_refused(connection, limit):
    with pytest.raises(VarlinkError, match=f"LimitExceeded.*{limit}") as refusal:
        while True:
            connection.reply()
    return refusal.value.parameters["maximum"]


def test_only_the_owner_or_root_changes_a_member(node):
    first, second = process_of(node, ALICE), process_of(node, ALICE)
    for pid in (first, second):
        call_as(node, ALICE, "Join", pid=pid)
    for method, parameters in [
        ("Join", {"pid": first, "request": {"threads": 1}}),
        ("Join", {"pid": process_of(node, ALICE)}),
        ("Leave", {"pid": first}),
        ("SetCap", {"uid": ALICE, "threads": 1}),
    ]:
        with pytest.raises(VarlinkError, match="PermissionDenied"):
            call_as(node, BOB, method, **parameters)
    assert [(member["uid"], member["budget"]) for member in node.members()] == [(ALICE, 6)] * 2
    call_as(node, ALICE, "Leave", pid=first)
    node.call("Leave", pid=second)
    assert not node.members()


def test_joining_many_times_does_not_dilute_another_user(node):
    bobs = node.join(on_device(0), user=BOB)
    for _ in range(5):
        node.join(on_device(0), user=ALICE)
    assert node.member(bobs.pid)["budget"] == 3


def test_connections_are_limited_for_each_user(bed):
    bed.start_node(descriptors=4096)
    with contextlib.ExitStack() as held:
        connections = [held.enter_context(connect_as(bed, ALICE)) for _ in range(513)]
        assert read_until_refused(connections[-1], "connections per user") == 512
        assert connections[-2].call("Status")["members"] == []
        assert_bob_is_served(bed)


def test_members_are_limited_for_each_user(bed):
    bed.start_node(descriptors=1024)
    call_as(bed, ALICE, "Join", pid=process_of(bed, ALICE), request={"kind": "run", "ranks": 254})
    last = process_of(bed, ALICE)
    call_as(bed, ALICE, "Join", pid=last)
    with pytest.raises(VarlinkError, match="members per user.*256"):
        call_as(bed, ALICE, "Join", pid=process_of(bed, ALICE))
    with pytest.raises(VarlinkError, match="members per user.*256"):
        call_as(bed, ALICE, "Join", pid=last, request={"kind": "run", "ranks": 1024})
    assert_bob_is_served(bed)


def test_requests_are_limited_for_each_user(node):
    # A one-way call with no reply to write is served far faster than the limit, even on a busy machine.
    with connect_as(node, ALICE) as connection:
        with pytest.raises((BrokenPipeError, ConnectionResetError)):
            for _ in range(2000):
                connection.socket.sendall(b'{"method":"","oneway":true}\0' * 1000)
        assert read_until_refused(connection, "requests per second") == 20000
    assert_bob_is_served(node)


def test_unread_replies_are_limited_for_each_user(node):
    for _ in range(4):
        node.join(kind="run", ranks=1000, name="n" * 60, command="c" * 250)
    size = len(json.dumps(node.call("Status"), separators=(",", ":")))
    with contextlib.ExitStack() as held:
        for _ in range(3 * (8 << 20) // size):
            connection = held.enter_context(connect_as(node, ALICE))
            connection.socket.sendall(STATUS)
            connection.socket.recv(1, socket.MSG_PEEK)
        assert read_until_refused(connection, "unread reply bytes") == 16 << 20
        assert len(call_as(node, BOB, "Status")["members"]) == 4000


def test_descriptors_are_sent_only_once_the_last_ones_are_taken(node):
    pid = process_of(node, ALICE)
    join = {"method": "io.allot.Broker.Join", "parameters": {"pid": pid, "pages": True}}
    last = {"method": "io.allot.Broker.Join", "parameters": {"pid": process_of(node, ALICE)}}
    with connect_as(node, ALICE) as connection:
        connection.socket.sendall(b"".join(json.dumps(call).encode() + b"\0" for call in (join, join, last)))
        wait_until(lambda: len(node.members()) == 2)
        assert read_until_refused(connection, "unread replies with descriptors") == 1


def daemon_cpu_seconds(bed):
    return int(Path(f"/proc/{bed.daemon.pid}/schedstat").read_text().split()[0]) / 1e9


def share_of_daemons_time(bed, work):
    """Repeats `work` until the daemon has spent 0.3 s. A busy machine can only lower the result."""
    began, before = time.monotonic(), daemon_cpu_seconds(bed)
    while (spent := daemon_cpu_seconds(bed) - before) < 0.3:
        work()
    return spent / (time.monotonic() - began)


def test_a_flood_of_reports_gets_a_bounded_share_of_the_daemons_time(node):
    node.join(kind="run", ranks=1000)
    with node.connect() as connection:
        connection.send("Join", pages=True)
        _, (page, fifo), _, _ = socket.recv_fds(connection.socket, 4096, 2)
    reports = b"".join(struct.pack("HHI56s", 3, 0, 1 + i % 2, b"") for i in range(64))

    def flood():
        select.select([], [fifo], [], 20)
        with contextlib.suppress(BlockingIOError):
            os.write(fifo, reports)

    assert share_of_daemons_time(node, flood) < 0.5
    os.close(page), os.close(fifo)


def test_calls_get_a_bounded_share_of_the_daemons_time_over_all_connections(node):
    for _ in range(4):
        call_as(node, ALICE, "Join", pid=process_of(node, ALICE), request={"kind": "run", "ranks": 1000})
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(connect_as(node, ALICE)).socket for _ in range(32)]
        for each in sockets:
            each.sendall(STATUS * 20)

        def drain():
            for each in select.select(sockets, [], [], 20)[0]:
                each.recv(1 << 22)

        assert share_of_daemons_time(node, drain) < 0.7
        assert_bob_is_served(node)


def test_a_client_that_does_not_read_holds_up_only_its_own_connection(node):
    node.join(kind="run", ranks=200)
    with connect_as(node, ALICE) as stuck:
        stuck.socket.sendall(STATUS * 8)
        stuck.socket.recv(1, socket.MSG_PEEK)
        for _ in range(8):
            assert len(call_as(node, ALICE, "Status")["members"]) == 200


def test_no_order_of_joins_reserves_more_ranks_than_the_limit(node):
    for _ in range(6):
        pid = process_of(node, ALICE)
        with contextlib.suppress(VarlinkError):
            call_as(node, ALICE, "Join", pid=pid)
            call_as(node, ALICE, "Join", pid=pid, request={"kind": "run", "running": 1, "ranks": 1024})
    assert 4000 < len(node.call("Status")["members"]) <= 4096


def resident_bytes(bed):
    return int(Path(f"/proc/{bed.daemon.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif("san" in BUILD.name, reason="a sanitizer keeps freed memory")
def test_unknown_fields_are_neither_kept_nor_stored(node):
    ballast = {"from_the_future": [{}] * 12000, "environment": {f"V{i}": "" for i in range(900)}}
    node.join(**ballast)
    before = resident_bytes(node)
    for _ in range(20):
        node.join(**ballast)
    assert resident_bytes(node) - before < 4 << 20
    assert max(page.stat().st_size for page in node.directory.glob("*.state/*.page")) == 8192


def test_the_requests_that_the_ledger_keeps_are_limited_for_each_user(node):
    request = {"device_nodes": ["n" * 60] * 1000}
    with pytest.raises(VarlinkError, match="request bytes per user"):
        for _ in range(140):
            call_as(node, ALICE, "Join", pid=process_of(node, ALICE), request=request)
    assert_bob_is_served(node)


def test_unfinished_calls_are_limited_for_each_user(bed):
    bed.start_node(descriptors=4096)
    with contextlib.ExitStack() as held:
        connections = [held.enter_context(connect_as(bed, ALICE)) for _ in range(300)]
        for connection in connections:
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                connection.socket.sendall(b" " * 60000)
        refused = select.select([connection.socket for connection in connections], [], [], 20)[0]
        assert b"buffered bytes per user" in refused[0].recv(4096)
        assert_bob_is_served(bed)


def test_a_join_whose_client_has_given_up_is_not_served(node):
    pid = process_of(node, 0)
    with node.connect() as watcher:
        watcher.send("Watch", more=True)
        assert watcher.reply()["event"] == "ready"
        node.pause_daemon()
        with node.connect() as connection:
            connection.send("Join", pid=pid)
        node.resume_daemon()
        patient = node.join()
        assert watcher.reply()["member"]["pid"] == patient.pid


def test_a_jobs_token_counts_only_among_one_users_processes(node):
    token = {"job": "00000000000000a1"}
    ids = [
        call_as(node, user, "Join", pid=process_of(node, user), request=token)["job_id"]
        for user in (ALICE, BOB, ALICE, BOB)
    ]
    assert ids[0] == ids[2] == token["job"] != ids[1] == ids[3]
    with pytest.raises(VarlinkError, match="NoSuchJob"):
        call_as(node, BOB, "ListJob", job_id=token["job"])


def everything_shown_to(bed, user, pid):
    with connect_as(bed, user) as connection:
        replies = [connection.call("Status")]
        with contextlib.suppress(VarlinkError):
            replies.append(connection.call("Explain", pid=pid))
        connection.send("Watch", more=True)
        return json.dumps([*replies, connection.reply()])


@pytest.mark.parametrize("hidepid", [False, True])
def test_other_users_see_no_more_than_proc_would_show_them(bed, hidepid):
    hiding = ["unshare", "-m", "sh", "-c", 'mount -t proc -o hidepid=2 proc /proc && exec "$@"', "sh"]
    bed.start_node(wrapper=hiding if hidepid else [])
    facts = {"command": "trainer --key secret1", "note": "secret2.py:3"}
    pid = bed.join(on_device("0,secret3"), user=ALICE, **facts).pid
    for user in (ALICE, 0):
        assert all(f"secret{i}" in everything_shown_to(bed, user, pid) for i in (1, 2, 3))
    shown = everything_shown_to(bed, BOB, pid)
    assert "secret" not in shown and '"budget": 6' in shown
    assert ("trainer" in shown, f'"pid": {pid}' in shown) == (not hidepid, not hidepid)


def test_running_out_of_descriptors_is_survived(bed):
    bed.start_node(descriptors=64)
    member = bed.library_member(on_device(0))
    with contextlib.ExitStack() as held:
        connections = [held.enter_context(connect_as(bed, ALICE + index // 8)) for index in range(64)]
        with pytest.raises(VarlinkError, match="Unavailable.*descriptors"):
            connections[-1].reply()
        with pytest.raises(VarlinkError, match="Unavailable"):
            connections[0].call("Join", pid=process_of(bed, ALICE))
        assert member.ask("threads") == 6
        late = bed.library_member(on_device(0), admitted=False)
    member.wait_for(3)
    assert {entry["pid"] for entry in bed.members()} == {member.pid, late.pid}


def test_a_job_name_stays_inert(node):
    name = "a\x1b[2J\nb\u202e$(touch x)"
    node.join(name=name, command=name)
    exports = node.run(ALLOT, "env", "--pid", process_of(node, 0), "--name", name, check=True).stdout
    assert "touch" not in exports
    assert {member["job"] for member in node.members()} == {"a?[2J?b???$(touch x)"}
    for text in (node.run(ALLOT, "status").stdout, node.members()[0]["command"]):
        assert "a?[2J?b" in text and not {"\x1b", "\u202e"} & set(text)


def test_a_client_trusts_another_users_daemon_only_in_that_users_own_directory(bed):
    directory = bed.directory / "alice"
    directory.mkdir(0o755)
    shutil.chown(directory, ALICE)
    env = {"ALLOT_SOCKET": directory / "allot.sock"}
    with open(ALLOTD, "rb") as program:  # Alice may not be able to reach the build
        bed.start(f"/proc/self/fd/{program.fileno()}", env=env, user=ALICE, pass_fds=[program.fileno()])
    wait_until(lambda: bed.run(ALLOT, "status", env=env).returncode == 0)
    directory.chmod(0o1777)
    assert bed.run(ALLOT, "status", env=env).returncode == 5
    job = bed.run(ALLOT, "run", "--", "true", env=env)
    assert job.returncode == 0 and "another user" in job.stderr
