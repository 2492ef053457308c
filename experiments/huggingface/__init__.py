"""Each family's published config fields and tensor names, and the experiment that reads them."""
