"""The local web app of `ds3l review`, for labeling images and refitting. The entry point is `server.review`."""
