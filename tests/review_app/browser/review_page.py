"""A page object for the review page."""

from playwright.sync_api import expect

from ds3l_fast.labels.table_parser import read_label_table


class ReviewPage:
    def __init__(self, page, session, table):
        self.page, self.session, self.table = page, session, table

    def get_tile(self, index):
        return self.page.locator(f"#tile-{index}")

    def get_class_button(self, name):
        return self.page.locator(f'#classes button[data-name="{name}"]')

    def get_image_ids(self, *indices):
        return [self.get_tile(index).get_attribute("title").partition("\n")[0] for index in indices]

    def get_selected_indices(self):
        script = "tiles => tiles.map(tile => Number(tile.dataset.index))"
        return sorted(self.page.eval_on_selector_all(".tile[aria-selected=true]", script))

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def drag_between(self, source, target):
        source.hover()
        self.page.mouse.down()
        target.hover()
        self.page.mouse.up()

    def expect_text(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)

    def read_labels(self):
        """Wait until no edit is pending, and return the table's labels by image id."""
        expect(self.page.locator("#save-status.pending")).to_have_count(0)
        rows = read_label_table(self.table) if self.table.exists() else []
        return {row.path: row.label for row in rows if row.label}
