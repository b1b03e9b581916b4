"""Images with a class for each pixel: finding their masks, reading those as class numbers, and cropping both alike."""
