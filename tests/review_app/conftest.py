import pytest

import ds3l_fast
from ds3l_fast.core.logging import log_scope
from ds3l_fast.review_app import fitting, server
from tests.support.images import FROZEN_BACKBONE, make_photos, write_image
from tests.support.review import remove_label_files


@pytest.fixture(scope="session")
def frozen_run(tmp_path_factory):
    source = make_photos(tmp_path_factory.mktemp("review") / "photos")
    write_image(source / "val/red/0.png", (200, 40, 40), 2000)  # its class index changes when NEW_CLASS is added
    write_image(source / "val/синий/0.png", (40, 40, 200), 2001)
    return ds3l_fast.train(source, out=source.parent / "run", quiet=True, **FROZEN_BACKBONE)


@pytest.fixture
def table(frozen_run):
    yield (path := frozen_run.path.parent / "photos/labeled.csv")
    remove_label_files(path)


@pytest.fixture
def session(frozen_run, table, monkeypatch):
    monkeypatch.setattr(fitting, "FULL_FIT_DEBOUNCE_SECONDS", 0.3)
    with log_scope(quiet=True), server.open_review_session(frozen_run, None, None) as session:
        yield session


@pytest.fixture
def url(session):
    with server.open_listener(0) as listener, server.run_server(session, listener) as url:
        yield url
