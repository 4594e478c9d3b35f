"""Fixtures that several test folders share."""

import pytest


@pytest.fixture(scope="session")
def control_plane():
    """One control plane for each test process, with the CRD, the scheduler and the main controllers, and no nodes."""
    from tests.harness.control_plane import control_plane  # imported late: most tests need no cluster

    with control_plane() as plane:
        plane.start_scheduler()
        plane.start_controllers()
        yield plane


@pytest.fixture
def namespace(control_plane):
    """A new namespace that enforces Pod Security `restricted`."""
    return control_plane.new_namespace()
