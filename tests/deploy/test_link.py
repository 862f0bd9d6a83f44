"""What `validate --port` says when the other end is not the firmware."""

import os
import re

import numpy as np
import pytest
import qemu
from torch import nn
from witness import samples_for

import ethosc
from ethosc.deploy.board import connect


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("link") / "model.tflite"
    ethosc.compile(nn.Linear(4, 2).eval(), samples_for((1, 4), count=8)).save(path)
    return path


def failure(compiled, port):
    with pytest.raises(ethosc.Error) as raised, connect(compiled, port, 115_200, 1):
        pass
    return str(raised.value)


def silent(connection, stop):
    stop.wait()


def closing(connection, stop):
    connection.recv(1)


def echoing(connection, stop):
    while data := connection.recv(100):
        connection.sendall(data)


def printing(connection, stop):
    while not stop.wait(0.02):
        connection.sendall(b"\x1b[2JHello from the demo\r\n")


def garbled(connection, stop):
    random = np.random.default_rng(0)
    while not stop.wait(0.02):
        connection.sendall(random.bytes(300))


@pytest.mark.parametrize(
    ("peer", "words"),
    [
        (silent, "nothing answered on socket://127.0.0.1:\\d+ in 1 s"),
        (closing, "the connection to .* was lost"),
        (echoing, "no intact reply.*other firmware"),
        (printing, "Hello from the demo.*other firmware"),
        (garbled, "baud rate may not be 115200"),
    ],
)
def test_a_peer_that_is_not_the_firmware(peer, words, compiled):
    with qemu.served(peer) as url:
        message = failure(compiled, url)
    assert re.search(words, message)
    assert message.isprintable()


def test_a_serial_device_with_nothing_behind_it(compiled):
    ours, theirs = os.openpty()
    try:
        assert "nothing answered" in failure(compiled, os.ttyname(theirs))
    finally:
        os.close(ours), os.close(theirs)


def test_a_port_that_cannot_be_opened(compiled, tmp_path):
    assert failure(compiled, str(tmp_path / "ttyACM9")).endswith("No such file or directory")
    assert "cannot open the port" in failure(compiled, str(compiled))
    assert "cannot open the port" in failure(compiled, "nonsense://")
