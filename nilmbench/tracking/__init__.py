"""Mirrors sweep directories to MLflow. Only `tracker` and `ui_server` can be imported without importing MLflow."""
