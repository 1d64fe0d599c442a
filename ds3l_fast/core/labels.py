"""Special values in an array of labels. Class indices are non-negative."""

UNLABELED = -1  # the image has no label
UNSEEN = -2  # the user labeled the image as belonging to none of the classes
