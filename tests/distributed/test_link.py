"""Messages between two links on loopback, in one process."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

from fwdfwd.distributed.gloo import INTERFACE_VARIABLE, create_gloo_group
from fwdfwd.distributed.link import Link
from fwdfwd.errors import LinkError


@contextlib.contextmanager
def open_link_pair():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as executor:
        sender, receiver = executor.map(lambda rank: Link(store, rank, 2, True), range(2))
    with contextlib.closing(sender), contextlib.closing(receiver):
        yield sender, receiver


def get_tcp_addresses():
    return {connection.laddr for connection in psutil.Process().net_connections("tcp")}


@pytest.fixture
def without_private_options(monkeypatch):
    monkeypatch.delattr(dist.ProcessGroupGloo, "_Options")


def test_a_send_does_not_block_and_tensors_keep_their_values_and_strides():
    tensors = [
        torch.randn(3000, 1000).T,  # This takes two chunks.
        torch.randn(4, 5, 6).bfloat16()[1:, 2, ::2],
        torch.arange(3).expand(2, 3),
        torch.empty(0, 3),
        torch.tensor(True),
    ]
    with open_link_pair() as (sender, receiver):
        sender.send_message(1, {"job": "é"}, tensors)
        message = receiver.receive_message(0)
        received = receiver.wait_for_tensors(message)
    assert message.header == {"job": "é"}
    torch.testing.assert_close(received, tensors, atol=0, rtol=0, check_stride=True)


def test_a_closed_peer_raises_a_link_error():
    with open_link_pair() as (link, peer):
        peer.close()
        with pytest.raises(LinkError, match="Process 0 has lost process 1"):
            link.receive_message(1)


@pytest.mark.parametrize("has_private_options", [True, False])
def test_local_links_bind_to_loopback_only(has_private_options, monkeypatch, request):
    monkeypatch.setenv(INTERFACE_VARIABLE, "absent0")  # gloo fails if it reads this value.
    if not has_private_options:
        request.getfixturevalue("without_private_options")
    previous_addresses = get_tcp_addresses()
    tensor = torch.randn(5, 3)
    with open_link_pair() as (sender, receiver):
        sender.send_message(1, None, [tensor])
        assert receiver.wait_for_tensors(receiver.receive_message(0))[0].equal(tensor)
        hosts = {address.ip for address in get_tcp_addresses() - previous_addresses}
    assert hosts in ({"127.0.0.1"}, {"::1"})


@pytest.mark.parametrize("value", [None, "absent0"])
def test_the_fallback_restores_the_interface_variable(value, without_private_options, monkeypatch):
    monkeypatch.delenv(INTERFACE_VARIABLE, raising=False)
    if value:
        monkeypatch.setenv(INTERFACE_VARIABLE, value)
    create_gloo_group(dist.HashStore(), 0, 1, is_local=True)
    assert os.environ.get(INTERFACE_VARIABLE) == value


def test_the_fallback_requires_a_loopback_interface(without_private_options, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", list)
    with pytest.raises(LinkError, match="no loopback interface"):
        create_gloo_group(dist.HashStore(), 0, 1, is_local=True)
