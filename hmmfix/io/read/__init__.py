"""A reader for each format of data file. `formats` picks among them."""
