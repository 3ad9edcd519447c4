"""The daemon as any Varlink client sees it."""

import json
import mmap
import os
import socket
import struct

import pytest
import varlink
from support.harness import ROOT, VarlinkError, on_device, wait_until


def test_the_pypi_client_introspects_and_lists_members(node):
    process = node.join(on_device(0))
    with varlink.Client(f"unix:{node.socket}") as client:
        assert "io.allot.Broker" in client.get_interfaces()
        description = client.get_interface("io.allot.Broker").description
        assert description == (ROOT / "proto/io.allot.Broker.varlink").read_text()
        with client.open("io.allot.Broker") as broker:
            assert [(member["pid"], member["budget"]) for member in broker.Status()["members"]] == [
                (process.pid, 6)
            ]


@pytest.mark.parametrize(
    ("message", "error", "cause"),
    [
        (b"", "BadMessage", "not JSON"),
        (b'{"method": "\xff"}', "BadMessage", "not JSON"),
        (b"[1]", "BadMessage", "no method"),
        (b'{"method": "io.allot.Broker.Status", "parameters": 3}', "BadMessage", "not an object"),
        (b"[" * 17 + b"]" * 17, "BadMessage", "16 levels"),
        (b" " * 65536, "LimitExceeded", "message bytes"),
    ],
    ids=["empty", "not UTF-8", "no method", "parameters", "deep", "long"],
)
def test_a_bad_message_closes_only_its_own_connection(node, message, error, cause):
    with node.connect() as bystander, node.connect() as connection:
        connection.socket.sendall(message + b"\0")
        with pytest.raises(VarlinkError, match=cause) as refusal:
            connection.reply()
        assert refusal.value.name == error
        with pytest.raises((EOFError, ConnectionResetError)):
            connection.reply()
        assert bystander.call("Status")["members"] == []


def test_a_message_at_the_limits_is_served(node):
    call = '{"method": "io.allot.Broker.Status", "deep": ' + "[" * 15 + '"[{\\"["' + "]" * 15 + "}"
    with node.connect() as connection:
        connection.socket.sendall(call.ljust(65535).encode() + b"\0")
        assert connection.reply()["node"]["processors"] == 96


def test_a_wrong_call_names_its_fault_and_keeps_the_connection(node):
    calls = [
        ("Dance", {}, "MethodNotFound.*Dance"),
        ("org.example.Status", {}, "InterfaceNotFound.*org.example"),
        ("Watch", {}, "ExpectedMore"),
        ("Join", {"pid": "1"}, "InvalidParameter.*pid"),
        ("Join", {"pid": 2**31 - 1}, "NoSuchProcess"),
        ("Join", {"request": []}, "InvalidParameter.*request"),
        ("Join", {"request": {"ranks": 0}}, "InvalidParameter.*ranks"),
        ("Join", {"request": {"affinity": "3-1"}}, "InvalidParameter.*affinity"),
        ("Join", {"request": {"environment": {"LOCAL_RANK": 1}}}, "InvalidParameter.*environment"),
        ("Leave", {}, "NoSuchProcess"),
        ("SetCap", {"job": "none", "threads": 1}, "NoSuchJob"),
    ]
    with node.connect() as connection:
        for method, parameters, fault in calls:
            with pytest.raises(VarlinkError, match=fault):
                connection.call(method, **parameters)
        assert connection.call("Status")["members"] == []


def test_calls_may_be_split_pipelined_and_one_way(node):
    join = {
        "method": "io.allot.Broker.Join",
        "parameters": {"request": {"from_the_future": 1}},
        "oneway": True,
    }
    stream = json.dumps(join).encode() + b"\0" + b'{"method": "io.allot.Broker.Status"}\0' * 50
    with node.connect() as connection:
        connection.socket.sendall(stream[:20])
        assert not node.members()
        connection.socket.sendall(stream[20:])
        connection.socket.shutdown(socket.SHUT_WR)
        for _ in range(50):
            assert [member["pid"] for member in connection.reply()["members"]] == [os.getpid()]


def test_watch_follows_a_member_from_join_to_exit(node):
    first = node.join(on_device(0))
    with node.connect() as connection:

        def next_event(kind):
            while (reply := connection.reply())["event"] != kind:
                assert reply["event"] == "changed"
            return reply.get("member", {}).get("pid")

        connection.send("Watch", more=True)
        assert (next_event("present"), next_event("ready")) == (first.pid, None)
        second = node.join(on_device(0))
        assert next_event("joined") == second.pid
        second.kill()
        assert next_event("left") == second.pid


def test_the_page_is_read_only_and_reports_go_back_through_the_fifo(node):
    with node.connect() as connection:
        connection.send("Join", pages=True)
        _, (page, fifo), _, _ = socket.recv_fds(connection.socket, 4096, 2)
    with open(page, "rb") as page, open(fifo, "wb", buffering=0) as fifo:
        assert struct.unpack("<4sIIHH", page.read(16))[::3] == (b"allt", 6)
        with pytest.raises(PermissionError):
            mmap.mmap(page.fileno(), 4096)
        fifo.write(struct.pack("HHI56s", 99, 0, 0, b"") + struct.pack("HHI56s", 3, 0, 2**31, b"\x1b" * 56))
        wait_until(lambda: node.member(os.getpid()).get("note") == "?" * 55)
        fifo.write(struct.pack("HHI56s", 4, 0, 0, b""))
        wait_until(lambda: not node.members())


def test_descriptors_that_a_call_has_no_use_for_are_closed(node):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with node.connect() as connection, open(reader, "rb") as reader:
        socket.send_fds(connection.socket, [b'{"method": "io.allot.Broker.Join"}\0'], [writer] * 5)
        os.close(writer)
        with pytest.raises(VarlinkError, match="NoSuchProcess"):
            connection.reply()
        wait_until(lambda: reader.read() == b"")


def test_a_call_sees_the_reports_and_ends_that_came_before_it(node):
    fixed, ended = node.library_member(on_device(0)), node.library_member(on_device(1))
    with node.connect() as connection:
        connection.call("Status")
        node.pause_daemon()
        connection.socket.sendall(b" ")  # This puts the connection first among the daemon's events.
        fixed.ask("fix", 5)
        node.kill(ended.process)
        connection.send("Status")
        node.resume_daemon()
        members = connection.reply()["members"]
    assert [(member["pid"], member["mode"]) for member in members] == [(fixed.pid, "fixed")]


def test_status_lists_one_job_on_request(node):
    node.join(on_device(0), name="other")
    pid = node.join(on_device(1), name="train").pid
    for wanted in ("train", str(pid), node.member(pid)["job_id"]):
        status = node.call("Status", job=wanted)
        assert [entry["pid"] for entry in status["jobs"] + status["members"]] == [pid, pid]
    assert node.call("Status", job="none")["members"] == []
