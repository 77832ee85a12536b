"""Notices go through `logging`."""

import logging
import warnings

import pytest

from tests.helpers import numeric, quiet_stack, run_script

X, y, _ = numeric()
TABLE = X.assign(a=["?", *map(str, X["a"][1:])])


@pytest.fixture
def logger():
    logger = logging.getLogger("kstack")
    yield logger
    logger.setLevel(logging.WARNING)
    logger.filters.clear()


def test_a_notice_is_one_plain_line_even_where_warnings_are_ignored(capsys, caplog):
    with warnings.catch_warnings(action="ignore"):
        quiet_stack(TABLE, target=y)
    [record] = caplog.records
    assert (record.name, record.levelname) == ("kstack", "WARNING")
    assert capsys.readouterr().err == f"kstack: {record.getMessage()}\n"
    assert "'?' among the numbers of 'a'" in record.getMessage()


def test_notices_can_be_silenced(logger, capsys):
    logger.setLevel(logging.ERROR)
    quiet_stack(TABLE, target=y)
    assert capsys.readouterr().err == ""


def test_notices_can_be_made_errors(logger):
    def refuse(record):
        raise RuntimeError(record.getMessage())

    logger.addFilter(refuse)
    with pytest.raises(RuntimeError, match="among the numbers"):
        quiet_stack(TABLE, target=y)


def test_a_notice_is_printed_once_where_the_user_has_set_up_logging():
    done = run_script("""
        import logging
        from kstack.messages import notice
        logging.basicConfig()
        notice("100% sure")
    """)
    assert done.stderr == "WARNING:kstack:100% sure\n"
