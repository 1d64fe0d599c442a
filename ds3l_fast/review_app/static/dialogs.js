// The behavior that all modal dialogs share.

/** Shows `dialog`, which its Cancel button, Escape and a click outside it close. Resolves once it has closed. */
export function showDialog(dialog) {
  dialog.querySelector(".cancel").onclick = () => dialog.close();
  dialog.onpointerdown = ({ target }) => {
    // Both ends of the click must be outside, or selecting text by dragging could close the dialog.
    dialog.onclick = (event) => {
      if (target === dialog && event.target === dialog) dialog.close();
    };
  };
  dialog.showModal();
  // The event is asynchronous, so it may belong to the previous time that `dialog` was shown.
  return new Promise((resolve) => (dialog.onclose = () => dialog.open || resolve()));
}
