"""Log scopes and the default handler."""

import logging

from ds3l_fast.core.logging import is_quiet, iterate_in_log_scope, log_scope, logger, use_log_scope


def test_messages_reach_stderr_without_configuration(capsys):
    logger.info("100% done")
    logger.warning("%d images skipped", 3)
    assert capsys.readouterr() == ("", "100% done\nWarning: 3 images skipped\n")


def test_warning_is_logged_once_per_scope(capsys):
    for _ in range(2):
        with log_scope() as warnings:
            logger.warning("repeated")
            logger.warning("repeated")
        assert warnings == ["repeated"] and capsys.readouterr().err == "Warning: repeated\n"


def test_quiet_scope_records_warnings_without_printing(capsys):
    with log_scope(quiet=True) as warnings:
        logger.info("progress")
        logger.warning("problem")
    assert warnings == ["problem"] and not capsys.readouterr().err


def test_nested_scope_inherits_quiet_and_has_own_warnings():
    with log_scope(quiet=True) as outer_warnings, log_scope() as inner_warnings:
        logger.warning("problem")
        assert is_quiet()
    assert (outer_warnings, inner_warnings) == ([], ["problem"])


def test_log_level_hides_warning_but_scope_records_it(capsys):
    logging.getLogger("ds3l_fast").setLevel(logging.ERROR)
    try:
        with log_scope() as warnings:
            logger.warning("problem")
    finally:
        logger.setLevel(logging.INFO)
    assert warnings == ["problem"] and not capsys.readouterr().err


def test_lazy_iterator_stays_quiet_without_silencing_caller():
    @use_log_scope
    def stream_quiet_flags(*, quiet):
        return iterate_in_log_scope(is_quiet() for _ in range(2))

    assert [(flag, is_quiet()) for flag in stream_quiet_flags(quiet=True)] == [(True, False)] * 2
