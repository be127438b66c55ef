from common.run.launch import launch_options, launched
