from deploy_rcnn.engine.op_models import engine_of, model_of, one_node_model  # noqa: F401
