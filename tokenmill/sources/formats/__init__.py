"""One reader for each file format. `choose.py` picks among them."""
