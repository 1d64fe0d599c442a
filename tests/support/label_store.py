"""A `LabelStore` on the images of `make_photos`, addressed by image id instead of row."""

from ds3l_fast.core.settings import Settings
from ds3l_fast.data.source_layout import scan_source_layout
from ds3l_fast.labels.path_matching import get_relative_id
from ds3l_fast.review_app.dataset import build_label_store
from tests.support.review import remove_label_files

A, B, C, D = (f"unlabeled/<i>{number}.webp" for number in range(4))
DIRECTORY_LABELED_ID = "labeled/red/0.PNG"


def read_training_labels(root, **options):
    layout = scan_source_layout(Settings(source=str(root), **options))
    return {
        get_relative_id(file, root): label for file, label in (layout.labels["labeled"] | layout.pool_labels).items()
    }


class StoreHarness:
    """A store on a new labeled.csv with the content `text` and no history."""

    def __init__(self, root, text, table=None, **options):
        self.table, self.settings = table or root / "labeled.csv", Settings(source=str(root), **options)
        remove_label_files(root / "labeled.csv")
        if text is not None:
            (root / "labeled.csv").write_bytes(text.encode())
        self.reopen_store()

    def reopen_store(self):
        """Replace the store, as a restart of the server does."""
        layout = scan_source_layout(self.settings)
        files = *layout.labels["labeled"], *layout.pool
        self.ids = list(dict.fromkeys(get_relative_id(file, self.settings.source) for file in files))
        self.store = build_label_store(self.settings, layout, self.ids, self.table)

    def set_labels(self, labels):
        return self.store.set_labels({self.ids.index(name): label for name, label in labels.items()})

    def get_labels(self):
        return {self.ids[row]: label for row, label in self.store.get_labels().items()}

    def get_lost_labels(self):
        """Reload the table, and return the label in the history and in the table of each lost label."""
        self.store.reload()
        return {self.ids[self.store.get_rows(image)[0]]: lost for image, lost in self.store.table.lost_labels.items()}
