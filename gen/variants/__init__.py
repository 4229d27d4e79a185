"""The table of kernel variants, a page for each kind of device. All else follows from it."""
