from common.run.plan.planner import plan_run
