from common.run.export import export_model
