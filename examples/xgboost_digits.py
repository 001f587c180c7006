"""shunter run --runtime xgboost-distributed --nodes 2 -- python examples/xgboost_digits.py"""

import os

import xgboost
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from xgboost.tracker import RabitTracker

host, port = os.environ["DMLC_TRACKER_URI"], int(os.environ["DMLC_TRACKER_PORT"])
task, workers = int(os.environ["DMLC_TASK_ID"]), int(os.environ["DMLC_NUM_WORKER"])
train_x, test_x, train_y, test_y = train_test_split(*load_digits(return_X_y=True), random_state=0)

# As with Kubeflow's runtime, the first task hosts the tracker.
if task == 0:
    tracker = RabitTracker(n_workers=workers, host_ip=host, port=port, sortby="task")
    tracker.start()

with xgboost.collective.CommunicatorContext(dmlc_tracker_uri=host, dmlc_tracker_port=port, dmlc_task_id=str(task)):
    shard = xgboost.DMatrix(train_x[task::workers], train_y[task::workers])
    model = xgboost.train({"objective": "multi:softmax", "num_class": 10, "max_depth": 4}, shard, 10)
    accuracy = (model.predict(xgboost.DMatrix(test_x)) == test_y).mean()
    print(f"worker {task} of {xgboost.collective.get_world_size()}: accuracy {accuracy:.3f}")

if task == 0:
    tracker.wait_for()
