"""The library behind vlmflow. It imports neither Prefect nor MLflow, and is private."""
