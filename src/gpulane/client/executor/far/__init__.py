"""What is sent to the far side. It imports only the standard library, cloudpickle and itself."""
