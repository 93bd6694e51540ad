"""Writing a trained model as a folder that stock libraries load."""
