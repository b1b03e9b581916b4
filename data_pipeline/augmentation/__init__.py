"""What training does to an image beside cropping it, which `views` does."""
